"""FASTA and FASTQ as fields: `sequence`, `name`, `fragment` and, of FASTQ, `quality`."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe._core.ragged import Ragged
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Schema
from datapipe.sources.fastx.fasta_parser import parse_fasta
from datapipe.sources.fastx.fastq_parser import parse_fastq
from datapipe.sources.fastx.first_records import FirstRecords, SequenceKind, first_records, looks_like_phred64
from datapipe.sources.fastx.text_records import TextRecords, fragment_of
from datapipe.sources.file_reader import FileInfo, FileOptions, RawRecords
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.text import text_blocks
from datapipe.sources.values.field_options import TEXT, RawType, apply_options, field_for
from datapipe.sources.values.findings import Findings, Unsuitable, first_in_each
from datapipe.sources.values.letters import reject_letters
from datapipe.storage import store_for

_PHRED = RawType(np.dtype(np.uint8), (None,))
_PARTS = {"FASTA": ("sequence", "name", "fragment"), "FASTQ": ("sequence", "name", "fragment", "quality")}
_RESIDUES = f"{string.ascii_letters}*-.".encode()
_LEAST_JUDGED_QUALITIES = 10_000  # a few good reads of Phred+33 can look like Phred+64


class UsualFields(NamedTuple):
    gives: str
    specs: list[FieldSpec]
    hints: list[str]


def usual_fields(path: str) -> tuple[list[UsualFields], str | None]:
    """Each plausible reading, and why a person must choose, if one must. A file without records has none."""
    first = _start_of(path)
    if first.is_empty:
        return [], None
    sequence, rest = FieldSpec("sequence", "sequence"), [FieldSpec("name", "name")]
    if first.format == "FASTQ":
        rest.append(FieldSpec("quality", "quality", follows="sequence"))
    _check_spec(path, first, sequence)
    dna = UsualFields("DNA", [replace(sequence, dna=True), *rest], [])
    protein = UsualFields("protein", [replace(sequence, protein=True), *rest], [])
    text = UsualFields("text", [sequence, *rest], [])
    kind = first.sequence_kind
    if kind is SequenceKind.DNA:
        return [dna], None
    if kind is SequenceKind.DNA_OR_PROTEIN:
        return [protein, dna], "its letters may be protein, or DNA with many ambiguity codes"
    if kind is SequenceKind.OTHER:
        return [text], "much of its text is neither bases nor amino acids, and may be comments or structures"
    hint = (
        "sequence seems to be protein, and is stored as text. For ids that can be bucketed and packed: "
        "-f sequence=sequence,protein -f name=name"
    )
    return [text._replace(hints=[hint])], None


def first_lines(path: str) -> list[str]:
    """The start of each part of the first record, for a person to look at."""
    records = _start_of(path).records
    parts = {"name": records.names, "sequence": records.sequences, "quality": records.qualities}
    return [f"First {part}: {rows[0][:60].decode(errors='replace')}" for part, rows in parts.items() if rows]


def check_phred33(path: str) -> None:
    """For a file that joins Phred+64 reads with no offset given: its qualities must rule that out."""
    qualities = b"".join(_start_of(path).records.qualities)
    if qualities and min(qualities) >= ord("@"):
        raise DataError(
            f"{path}: the dataset was made with --quality-offset 64, and these qualities may be Phred+64 or "
            "Phred+33. Say which, with --quality-offset 64 or --quality-offset 33."
        )


def may_be_phred64(path: str) -> bool:
    return looks_like_phred64(_start_of(path).records)


def _check_not_phred64(place: str, records: TextRecords) -> None:
    if looks_like_phred64(records):
        raise DataError(
            f"{place}: the qualities look like Phred+64, as Illumina wrote them before 2011. If they are, pass "
            "--quality-offset 64. If they are Phred+33, and all very high, pass --quality-offset 33."
        )


def _raw_type(spec: FieldSpec) -> RawType:
    return _PHRED if spec.path == "quality" else TEXT


def _start_of(path: str) -> FirstRecords:
    first = first_records(path)
    if first is None:
        raise DataError(f"{path} is no longer FASTA or FASTQ. Run the command again.")
    return first


def describe(path: str, specs: Sequence[FieldSpec], options: FileOptions) -> FileInfo:
    first, stat = _start_of(path), store_for(path).stat(path)
    info = FileInfo(count=0 if first.is_empty else None, size=stat.size if stat else 0)
    for spec in specs:
        _check_spec(path, first, spec)
        try:
            info.fields[spec.name] = field_for(spec, _raw_type(spec))
        except Unsuitable as error:
            raise DataError(f"{path}: {spec.path} {error}.") from None
    if options.quality_offset is None and any(spec.path == "quality" for spec in specs):
        _check_not_phred64(path, first.records)
    return info


def _check_spec(path: str, first: FirstRecords, spec: FieldSpec) -> None:
    parts = _PARTS[first.format]
    if spec.path not in parts:
        raise DataError(
            f"{path} is {first.format}, which has no {spec.place}.{did_you_mean(spec.path, parts)} "
            f"It has {', '.join(parts)}."
        )
    if spec.attribute or spec.cut_by or spec.column or spec.axis or spec.rows or spec.whole or spec.physical:
        raise UsageError(
            f"{path} is {first.format}: {spec.name} cannot use an attribute, offsets, lengths, column, axis, "
            "rows, whole or physical."
        )
    if spec.path == "sequence" and not spec.alphabet and first.sequence_kind is SequenceKind.DIGITS:
        raise DataError(
            f"{path} holds digits, which are no sequence. If it is a QUAL file, join it with its FASTA file into "
            "FASTQ. If each digit is a letter, name them: -f s=sequence,alphabet=0123456789"
        )


def read(
    path: str, specs: Sequence[FieldSpec], schema: Schema, runs: list[range] | None, options: FileOptions
) -> Iterator[RawRecords]:
    """Reads the whole file: where a record begins is known only from all before it."""
    first, limits = _start_of(path), options.limits
    kind = first.sequence_kind
    blocks = text_blocks(path, limits.slab_bytes)
    if first.format == "FASTQ":
        parsed = parse_fastq(blocks, limits.record_bytes, path)
    else:
        parsed = parse_fasta(blocks, limits.record_bytes, path)
    start = 0
    for records in parsed:
        raw = RawRecords.blank(start, len(records.names), specs)
        raw.lines = records.lines
        for record, size in records.oversize.items():
            raw.findings[specs[0].name].reject(record, *limits.oversize(size))
        parts = {part: _part(records, part) for part in {spec.path for spec in specs} - {"quality"}}
        if first.format == "FASTQ":
            # Wrong qualities show a damaged record even where they are not stored.
            owner = next((spec for spec in specs if spec.path == "quality"), None)
            offset = options.quality_offset if owner else 33
            # A file may begin with reads that are bad throughout, or be joined from several.
            if offset is None and sum(map(len, records.qualities)) >= _LEAST_JUDGED_QUALITIES:
                _check_not_phred64(f"{path}, from line {records.lines[0]} on", records)
            parts["quality"] = _scores(records, offset or 33, raw.findings[(owner or specs[0]).name])
        for spec in specs:
            findings = raw.findings[spec.name]
            if spec.path == "sequence" and first.format == "FASTA":
                _check_sequences(spec, parts["sequence"], kind, findings)
            raw.columns[spec.name] = apply_options(spec, _raw_type(spec), parts[spec.path], findings)
        yield raw
        start += raw.count


def _part(records: TextRecords, part: str) -> Ragged:
    if part == "fragment":
        return Ragged.of_bytes([fragment_of(name) for name in records.names])
    return Ragged.of_bytes(records.names if part == "name" else records.sequences)


def _check_sequences(spec: FieldSpec, sequences: Ragged, kind: SequenceKind, findings: Findings) -> None:
    """A sequence must not hide another record's header. Protein that is stored as text must not hide anything."""
    if kind is SequenceKind.OTHER or ">" in (spec.alphabet or ""):
        return
    for record, position, _ in first_in_each(sequences.values == ord(">"), sequences.offsets):
        reason = f"'>' at position {position} is not part of a sequence"
        findings.reject(record, reason, "If a header begins there, put a line end before it", is_rare=False)
    is_protein_text = kind is not SequenceKind.DNA and not spec.has_letters
    if is_protein_text and sequences.values.tobytes().translate(None, _RESIDUES):
        remedy = "Mend the file (a comment line begins with ';'), or name all letters with alphabet="
        reject_letters(
            sequences, ~np.isin(sequences.values, list(_RESIDUES)), "an amino acid", findings, remedy
        )


def _scores(records: TextRecords, offset: int, findings: Findings) -> Ragged:
    text = Ragged.of_bytes(records.qualities)
    have, wanted = text.lengths, np.fromiter(map(len, records.sequences), np.int64, len(text))
    for record in np.flatnonzero(have != wanted).tolist():
        findings.reject(
            record, f"it has {have[record]:,} qualities for {wanted[record]:,} bases", "Mend the file"
        )
    scores, highest = text.values - np.uint8(offset), ord("~") - offset
    if scores.max(initial=0) > highest:
        remedy = "Mend the file"
        if offset == 64:
            remedy = (
                "If it is Phred+33, pass --quality-offset 33. Solexa scores must be converted to Phred first"
            )
        for record, position, _ in first_in_each(scores > highest, text.offsets):
            reason = f"the quality at position {position} is not from '{chr(offset)}' to '~'"
            findings.reject(record, reason, remedy, is_rare=offset == 33)
    return Ragged(scores, text.offsets)
