"""FASTA and FASTQ as fields: `sequence`, `name`, `fragment` and, of FASTQ, `quality`."""

import contextlib
import enum
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe._core.ragged import Ragged
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import MAX_RECORD_BYTES, Schema
from datapipe.sources.fastx.parsers import TextRecords, fragment_of, parse_fasta, parse_fastq
from datapipe.sources.fields import TEXT, RawType, apply_options, field_for
from datapipe.sources.file_reader import Choice, FileInfo, FileOptions, RawRecords, Reading
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values import BadRecord, Findings, first_in_each, reject_letters
from datapipe.storage.streams import stat_of, text_blocks

_BLOCK_BYTES, _MOST_BLOCKS = 30 << 10, 4
_JUDGED_RECORDS, _JUDGED_LETTERS = 100, 10_000
_LETTERS = string.ascii_uppercase.encode()
_SAM = re.compile(rb"@(HD|SQ|RG|PG)\t")
_PIR = re.compile(rb">(P1|F1|DL|DC|RL|RC|D1|N1|N3|XX);")
_FIRST_LINE = re.compile(rb"^[ \t]*([^\s;#].*)", re.MULTILINE)
_PHRED = RawType(np.dtype(np.uint8), (None,))
_PARTS = {"FASTA": ("sequence", "name", "fragment"), "FASTQ": ("sequence", "name", "fragment", "quality")}
_RESIDUES = f"{string.ascii_letters}*-.".encode()
_LEAST_JUDGED_QUALITIES = 10_000  # a few good reads of Phred+33 can look like Phred+64


class SequenceKind(enum.Enum):
    DNA = enum.auto()
    PROTEIN = enum.auto()
    DNA_OR_PROTEIN = enum.auto()
    DIGITS = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class FirstRecords:
    """`format` is "FASTA" or "FASTQ". The last of the `records` may be cut short."""

    format: str
    records: TextRecords
    is_empty: bool = False

    @property
    def sequence_kind(self) -> SequenceKind:
        if self.format == "FASTQ":
            return SequenceKind.DNA
        text = b"".join(self.records.sequences[:_JUDGED_RECORDS]).upper()
        # Gaps, stops and masks say nothing either way.
        text = text.translate(None, b"-.*X")[:_JUDGED_LETTERS]
        digits = len(text) - len(text.translate(None, string.digits.encode()))
        not_letters, not_bases = len(text.translate(None, _LETTERS)), len(text.translate(None, b"ACGTUN"))
        if 2 * digits > len(text):
            return SequenceKind.DIGITS
        if 5 * not_letters > len(text):
            return SequenceKind.OTHER
        if 3 * not_bases > len(text):
            return SequenceKind.PROTEIN
        rarest_base = min(text.replace(b"U", b"T").count(base) for base in b"ACGT")
        if 10 * (not_bases - not_letters) > len(text) and 20 * rarest_base < len(text):
            return SequenceKind.DNA_OR_PROTEIN
        return SequenceKind.DNA


def _looks_like_phred64(records: TextRecords) -> bool:
    """No quality is below ';', and many are above 'K'. Unlike in PacBio's Phred+33, few are near '~'."""
    codes = np.frombuffer(b"".join(records.qualities), np.uint8)
    if not len(codes) or codes.min() < ord(";"):
        return False
    return bool((codes > ord("K")).mean() > 0.1 and (codes > ord("n")).mean() < 0.3)


def first_records(path: str) -> FirstRecords | None:
    """None if the file is neither FASTA nor FASTQ. It reads a bounded part, however long the first record is."""
    with contextlib.closing(text_blocks(path, _BLOCK_BYTES)) as blocks:
        head = [block for _, block in zip(range(_MOST_BLOCKS), blocks)]
    text = b"".join(head)
    if len(head) < _MOST_BLOCKS and not text.strip():
        return FirstRecords("FASTQ", TextRecords(), is_empty=True)  # it has every part that FASTA has
    first = _FIRST_LINE.search(text)
    if first is None or not first[1].startswith((b">", b"@")):
        return None
    if _SAM.match(first[1]):
        raise DataError(f"{path} is SAM. Convert it first: samtools fastq FILE > reads.fq")
    if _PIR.match(first[1]):
        raise DataError(
            f"{path} is PIR, in which a line of description follows each header. Remove those lines first: "
            "sed '/^>/{n;d}' FILE > sequences.fa"
        )
    if first[1].startswith(b">"):
        return FirstRecords("FASTA", _joined(list(parse_fasta([text], MAX_RECORD_BYTES, path))))
    found = []
    # The last record is cut here, and reading the file will name any other fault.
    with contextlib.suppress(DataError):
        for records in parse_fastq([text], MAX_RECORD_BYTES, path):
            found.append(records)
    return FirstRecords("FASTQ", _joined(found))


def _joined(parts: list[TextRecords]) -> TextRecords:
    joined = TextRecords()
    for part in parts:
        joined.names += part.names
        joined.sequences += part.sequences
        joined.qualities += part.qualities
    return joined


def sniff(path: str, file: IO[bytes], within: int) -> str | None:
    first = first_records(path)
    return first.format if first else None


def listed_splits(path: str) -> tuple[list[str], list[str]]:
    return [], []


def suggest(path: str, splits: list[str], several_files: bool, options: FileOptions) -> Choice:
    first = _start_of(path)
    if first.is_empty:
        return Choice(path, [])
    _check_spec(path, first, FieldSpec("sequence", "sequence"))
    readings, doubt = _readings(first)
    records = first.records
    if options.quality_offset is None and _looks_like_phred64(records):
        doubt = "its qualities look like Phred+64, as Illumina wrote them before 2011"
        readings = [
            replace(readings[0], result=f"Phred+{offset}", options=["--quality-offset", offset])
            for offset in ("64", "33")
        ]
    parts = {"name": records.names, "sequence": records.sequences, "quality": records.qualities}
    starts = [
        f"First {part}: {rows[0][:60].decode(errors='replace')}" for part, rows in parts.items() if rows
    ]
    return Choice(path, readings, doubt, remarks=starts)


def _readings(first: FirstRecords) -> tuple[list[Reading], str | None]:
    """Each plausible reading of the letters, and why a person must choose, if one must."""
    sequence, rest = FieldSpec("sequence", "sequence"), [FieldSpec("name", "name")]
    if first.format == "FASTQ":
        rest.append(FieldSpec("quality", "quality", follows="sequence"))
    dna = Reading([replace(sequence, dna=True), *rest], result="DNA")
    protein = Reading([replace(sequence, protein=True), *rest], result="protein")
    text = Reading([sequence, *rest], result="text")
    kind = first.sequence_kind
    if kind is SequenceKind.DNA:
        return [dna], None
    if kind is SequenceKind.DNA_OR_PROTEIN:
        return [protein, dna], "its letters may be protein, or DNA with many ambiguity codes"
    if kind is SequenceKind.OTHER:
        return [text], "much of its text is neither bases nor amino acids, and may be comments or structures"
    text.hints.append(
        "sequence seems to be protein, and is stored as text. For ids that can be bucketed and packed: "
        "-f sequence=sequence,protein -f name=name"
    )
    return [text], None


def _check_phred33(path: str, records: TextRecords) -> None:
    """For a file that joins Phred+64 reads with no offset given: its qualities must rule that out."""
    qualities = b"".join(records.qualities)
    if qualities and min(qualities) >= ord("@"):
        raise DataError(
            f"{path}: the dataset was made with --quality-offset 64, and these qualities may be Phred+64 or "
            "Phred+33. Say which, with --quality-offset 64 or --quality-offset 33."
        )


def _check_not_phred64(place: str, records: TextRecords) -> None:
    if _looks_like_phred64(records):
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
    first, stat = _start_of(path), stat_of(path)
    info = FileInfo(count=0 if first.is_empty else None, size=stat.size if stat else 0)
    for spec in specs:
        _check_spec(path, first, spec)
        try:
            info.fields[spec.name] = field_for(spec, _raw_type(spec))
        except BadRecord as error:
            raise error.at(f"{path}: {spec.path}") from None
    if options.quality_offset is None and any(spec.path == "quality" for spec in specs):
        _check_not_phred64(path, first.records)
        if options.follows_phred64:
            _check_phred33(path, first.records)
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
