"""FASTA and FASTQ, plain or compressed, as people save them.

The parsers are ours because the usual libraries refuse blank lines, wrapped FASTQ and byte-order marks.
"""

import bz2
import codecs
import contextlib
import itertools
import lzma
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from isal import igzip, isal_zlib

from datapipe._core.checks import did_you_mean
from datapipe._core.ragged import Column, Ragged
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import MAX_RECORD_BYTES, Schema
from datapipe.sources.file_reader import SLAB_BYTES, Description, Reading, too_large
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values import field_options as values
from datapipe.sources.values.findings import Findings, Unsuitable, first_in_each
from datapipe.storage import store_for
from datapipe.storage.remote_file import open_binary

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": igzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE: Any = (EOFError, UnicodeError, isal_zlib.error, OSError, lzma.LZMAError)
_SPACE = b" \t\n\v\f"
_NO_BREAK_SPACE = "\u00a0".encode()
_PHRED = values.RawType(np.dtype(np.uint8), (None,))
_PARTS = {"FASTA": ("sequence", "name"), "FASTQ": ("sequence", "name", "quality")}


class _Records(NamedTuple):
    parts: dict[str, list[bytes]]
    lines: Sequence[int]


def _text(path: str, size: int = SLAB_BYTES) -> Iterator[bytes]:
    """The file in blocks of UTF-8 with plain line ends, the last of which ends a line."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_binary(path))
        for magic, opener in _OPENERS.items():
            if file.peek(8).startswith(magic):
                file = stack.enter_context(opener(file))
                break
        try:
            blocks: Iterator[bytes] = iter(lambda: file.read(size), b"")
            if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                blocks = (text.encode() for text in codecs.iterdecode(blocks, "utf-16"))
            held = b""
            for block in blocks:
                block = held + block
                # A line end or a byte-order mark may straddle two blocks.
                cut = len(block.rstrip(b"\r\xef\xbb"))
                block, held = block[:cut], block[cut:]
                if b"\r" in block:
                    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                # Files that were joined with `cat` have byte-order marks inside, too.
                yield block if block.isascii() else block.replace(codecs.BOM_UTF8, b"")
            yield held.replace(b"\r", b"") + b"\n"
        except _DAMAGE as error:
            if isinstance(error, OSError) and (error.errno or path in str(error)):
                raise  # the disk's or the store's failure, and not the decompressor's
            raise DataError(
                f"{path} is cut short or damaged ({error}). Copy or download it again."
            ) from error


def format_of(path: str) -> str | None:
    """FASTA, FASTQ or None, by content."""
    lines = (line.strip() for line in next(_text(path, 1 << 16)).split(b"\n"))
    first = next((line for line in lines if line and line[:1] not in b";#"), b"")
    if re.match(rb"@(HD|SQ|RG|PG)\t", first):
        raise DataError(f"{path} is SAM. Convert it first: samtools fastq FILE > reads.fq")
    return {b">": "FASTA", b"@": "FASTQ"}.get(first[:1])


def default_fields(path: str) -> list[str]:
    """Sequences are DNA unless the first ones are plainly protein."""
    parts = next(records_of(path)).parts
    letters = b"".join(parts["sequence"][:100])[:10_000].upper()
    protein = "quality" not in parts and 3 * len(letters.translate(None, b"ACGTUN-.")) > len(letters) >= 10
    fields = [
        "sequence=sequence" + ("" if protein else ",dna"),
        "name=name",
        "quality=quality,follows=sequence",
    ]
    return fields[: len(parts)]


def _squeezed(text: bytes) -> bytes:
    return (text if text.isascii() else text.replace(_NO_BREAK_SPACE, b"")).translate(None, _SPACE)


def _check_pending(path: str, line: int, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise DataError(f"{path}: the record at line {line} is too large: so far {too_large(size)}.")


def _fasta(path: str) -> Iterator[_Records]:
    pending, size, line = [b"\n"], 0, 0
    for block in itertools.chain(_text(path), [None]):
        if block is not None and b">" not in block:
            pending.append(block)
            _check_pending(path, line, size := size + len(block))
            continue
        text = b"".join([*pending, block or b""])
        if b" >" in text or b"\t>" in text:
            text = re.sub(rb"\n[ \t]+>", b"\n>", text)
        cut = len(text) if block is None else max(text.rfind(b"\n>"), 0)
        pending, size = [text[cut:]], len(text) - cut
        # Only the first block has a preamble, of comments and blank lines.
        preamble, *entries = text[:cut].split(b"\n>")
        line += preamble.count(b"\n")
        records = _Records({"name": [], "sequence": []}, lines := [])
        for entry in entries:
            lines.append(line + 1)
            line += entry.count(b"\n") + 1
            name, _, sequence = entry.partition(b"\n")
            if b";" in sequence:
                sequence = b"".join(row for row in sequence.split(b"\n") if not row.startswith(b";"))
            records.parts["name"].append(name.strip())
            records.parts["sequence"].append(_squeezed(sequence))
        if entries:
            yield records


def _fastq(path: str) -> Iterator[_Records]:
    pending: list[bytes] = []
    size, tried, line = 0, 0, 1
    for block in itertools.chain(_text(path), [None]):
        pending.append(block or b"")
        size += len(pending[-1])
        if block is not None and size < 2 * tried:
            continue  # a record of many blocks is not parsed again for each
        *lines, rest = b"".join(pending).split(b"\n")
        records, used = _four_line_records(lines, line) or _any_records(path, lines, line, block is None)
        line += used
        pending = [b"\n".join([*lines[used:], rest])]
        size = tried = len(pending[0])
        _check_pending(path, line, size)
        if used and records.lines:
            yield records


def _four_line_records(lines: list[bytes], line: int) -> tuple[_Records, int] | None:
    """The usual form, with no Python per record. None if these lines have another."""
    used = len(lines) // 4 * 4
    names, sequences, pluses, qualities = (lines[i:used:4] for i in range(4))
    headers, letters = b"\n" + b"\n".join(names), b"".join([*sequences, *qualities])
    if (
        not used
        or headers.count(b"\n@") != len(names)
        or (b"\n" + b"\n".join(pluses)).count(b"\n+") != len(names)
        or list(map(len, sequences)) != list(map(len, qualities))
        or not letters.isascii()
        or any(space in letters for space in _SPACE)
    ):
        return None
    parts = {"name": list(map(bytes.strip, headers.split(b"\n@")[1:])), "sequence": sequences}
    return _Records({**parts, "quality": qualities}, range(line, line + used, 4)), used


def _any_records(path: str, lines: list[bytes], line: int, final: bool) -> tuple[_Records, int]:
    """Wrapped records, blank lines and stray spaces. Also returns how many lines the whole records took."""
    starts: list[int] = []
    records = _Records({"name": [], "sequence": [], "quality": []}, starts)
    rows = [_squeezed(row) for row in lines]
    at = 0
    while at < len(rows):
        if not rows[at] or (not starts and line == 1 and rows[at][:1] in b";#"):
            at += 1
            continue
        if rows[at][:1] != b"@":
            raise DataError(
                f"{path} line {line + at}: {lines[at][:30]!r} should begin a FASTQ record with '@'. The record "
                "before it may have more or fewer qualities than bases. Mend the file there."
            )
        plus = next((i for i in range(at + 1, len(rows)) if rows[i][:1] in (b"+", b"@")), len(rows))
        if plus < len(rows) and rows[plus][:1] == b"@":
            raise DataError(
                f"{path} line {line + at}: this FASTQ record has no '+' line. Mend the file there."
            )
        sequence, end, size = b"".join(rows[at + 1 : plus]), plus + 1, 0
        while size < len(sequence) and end < len(rows):
            # '@' is a quality too. It begins the next record where it cannot be the rest of this one.
            if rows[end][:1] == b"@" and (
                (size and size + len(rows[end]) > len(sequence)) or _begins_record(rows, end)
            ):
                break
            size, end = size + len(rows[end]), end + 1
        if plus == len(rows) or (end >= len(rows) - 4 and not final):
            if not final:
                break
            raise DataError(
                f"{path} is cut short in the record at line {line + at}. Copy or download it again."
            )
        starts.append(line + at)
        records.parts["name"].append(lines[at].partition(b"@")[2].strip())
        records.parts["sequence"].append(sequence)
        records.parts["quality"].append(b"".join(rows[plus + 1 : end]))
        at = end
    return records, at


def _begins_record(rows: list[bytes], at: int) -> bool:
    """Whether a line is followed by a sequence and a '+' line."""
    sequence, plus, *_ = [*filter(None, rows[at + 1 : at + 5]), b"", b""]
    return sequence[:1] not in b"@+" and plus in (b"+", b"+" + rows[at][1:])


def records_of(path: str) -> Iterator[_Records]:
    return (_fastq if format_of(path) == "FASTQ" else _fasta)(path)


def _raw_type(spec: FieldSpec) -> values.RawType:
    return _PHRED if spec.path == "quality" else values.TEXT


def describe(path: str, specs: Sequence[FieldSpec]) -> Description:
    kind = format_of(path) or "FASTA"
    fields = []
    for spec in specs:
        if spec.path not in _PARTS[kind]:
            raise DataError(
                f"{path} is {kind}, which has no {spec.place}.{did_you_mean(spec.path, _PARTS[kind])} "
                f"It has {', '.join(_PARTS[kind])}."
            )
        if spec.attribute or spec.offsets or spec.column or spec.axis:
            raise UsageError(
                f"{path} is {kind}: {spec.name} cannot use an attribute, offsets, column or axis."
            )
        try:
            fields.append(values.field_for(spec, _raw_type(spec)))
        except Unsuitable as error:
            raise DataError(f"{path}: {spec.path} {error}.") from None
    stat = store_for(path).stat(path)
    return Description(fields, None, stat.size if stat else 0)


def read(
    path: str, specs: Sequence[FieldSpec], schema: Schema, start: int, stop: int | None
) -> Iterator[Reading]:
    """Reads the whole file: where a record begins is known only from all before it."""
    for records in records_of(path):
        parts = {name: Ragged.of_bytes(rows) for name, rows in records.parts.items()}
        findings = {spec.name: Findings() for spec in specs}
        if "quality" in parts:
            owner = next((spec for spec in specs if spec.path == "quality"), specs[0])
            parts["quality"] = _phred(parts["quality"], parts["sequence"], findings[owner.name])
        columns: dict[str, Column] = {
            spec.name: values.convert(spec, _raw_type(spec), parts[spec.path], findings[spec.name])
            for spec in specs
        }
        yield Reading(start, len(records.lines), columns, findings, lines=records.lines)
        start += len(records.lines)


def _phred(quality: Ragged, sequence: Ragged, findings: Findings) -> Ragged:
    have, wanted = quality.lengths, sequence.lengths
    for record in np.flatnonzero(have != wanted).tolist():
        findings.reject(
            record, f"it has {have[record]:,} qualities for {wanted[record]:,} bases. Mend the file"
        )
    scores = quality.values - np.uint8(33)
    if scores.max(initial=0) > 93:
        for record, position, _ in first_in_each(scores > 93, quality.offsets):
            findings.reject(
                record, f"the quality at position {position} is not from '!' to '~'. Mend the file"
            )
    return replace(quality, values=scores)
