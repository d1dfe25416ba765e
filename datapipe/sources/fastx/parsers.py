"""Parsing FASTA and FASTQ from blocks of text.

The parsers are ours because the usual libraries refuse blank lines, wrapped FASTQ and byte-order marks.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from datapipe.errors import DataError
from datapipe.storage.streams import MAX_LINE_BYTES, line_too_long

_SPACE = b" \t\n\v\f"
_SRA_MATE = re.compile(rb"[SED]RR\d+\.\d+\.\d")  # run, spot and read, as `fastq-dump --readids` names them
_NO_BREAK_SPACE = "\u00a0".encode()
_INDENTED_HEADER = re.compile(rb"\n[ \t]+>")


@dataclass
class TextRecords:
    """Neighbouring records of a file.

    Attributes:
        names: each header line, without its first character.
        sequences: without line ends and spaces.
        qualities: likewise. FASTA has none.
        lines: the number of each header line.
        oversize: the size of each record that is too large to hold, by its place here. Its sequence is empty.
    """

    names: list[bytes] = field(default_factory=list)
    sequences: list[bytes] = field(default_factory=list)
    qualities: list[bytes] = field(default_factory=list)
    lines: Sequence[int] = ()
    oversize: dict[int, int] = field(default_factory=dict)


def _without_spaces(text: bytes) -> bytes:
    if not text.isascii():
        text = text.replace(_NO_BREAK_SPACE, b"")
    return text.translate(None, _SPACE)


def first_word(name: bytes) -> bytes:
    words = name.split(maxsplit=1)
    return words[0] if words else b""


def fragment_of(name: bytes) -> bytes:
    """What the two mates of a pair have in common: a name's first word, without the mate's number."""
    word = first_word(name)
    return word[:-2] if word.endswith((b"/1", b"/2")) or _SRA_MATE.fullmatch(word) else word


def fasta_pieces(blocks: Iterable[bytes], path: str, comments: bytes) -> Iterator[tuple[bytes, TextRecords]]:
    """For each block, the letters before its first header, and the records that begin in it.

    Those letters go on from the block before, so a chromosome is never held whole. A line that begins with one of
    `comments` is left out.
    """
    comment = re.compile(rb"\n[ \t]*[%s][^\n]*" % re.escape(comments))
    line = 0  # in which the text so far ends
    held = b"\n"  # so that every header follows a line end
    for block in itertools.chain(blocks, [b"\n"]):
        text = held + block
        if held and _is_too_long(text, comments):
            raise line_too_long(path, line + 1)
        # Only a line of letters can be parted between two blocks.
        last_line, held = text.rfind(b"\n"), b""
        if last_line >= 0 and not _are_letters(text[last_line:], comments):
            text, held = text[:last_line], text[last_line:]
        if any(mark in text for mark in comments):
            text = comment.sub(b"\n", text)
        before, *entries = _split_at_headers(text)
        line += before.count(b"\n")
        lines: list[int] = []
        records = TextRecords(lines=lines)
        for entry in entries:
            lines.append(line + 1)
            line += entry.count(b"\n") + 1
            name, _, sequence = entry.partition(b"\n")
            records.names.append(name.strip())
            records.sequences.append(_without_spaces(sequence))
        yield _without_spaces(before), records


def _are_letters(line: bytes, comments: bytes) -> bool:
    """Whether a line is neither a header nor a comment, nor blank so far."""
    start = line.lstrip()[:1]
    return bool(start) and start not in b">" + comments


def _is_too_long(text: bytes, comments: bytes) -> bool:
    """Of the line after the text's first line end. Only letters may have any length: they can be a chromosome."""
    if len(text) <= MAX_LINE_BYTES:
        return False
    line = text[1:].partition(b"\n")[0]
    return len(line) > MAX_LINE_BYTES and not _are_letters(line, comments)


def _split_at_headers(text: bytes) -> list[bytes]:
    if b">" not in text:
        return [text]
    if b" >" in text or b"\t>" in text:
        text = _INDENTED_HEADER.sub(b"\n>", text)
    return text.split(b"\n>")


def parse_fasta(blocks: Iterable[bytes], record_bytes: int, path: str) -> Iterator[TextRecords]:
    """Whole records, about a block at a time. One with more than `record_bytes` letters is not held."""
    waiting = TextRecords()  # for the end of their last sequence
    rest: list[bytes] = []
    rest_size = 0
    for letters, records in fasta_pieces(blocks, path, comments=b";"):
        rest_size += len(letters)
        if rest_size <= record_bytes:
            rest.append(letters)
        if records.names:
            if waiting.names:
                yield _finished(waiting, rest, rest_size, record_bytes)
            waiting, rest, rest_size = records, [], 0
    if waiting.names:
        yield _finished(waiting, rest, rest_size, record_bytes)


def _finished(records: TextRecords, rest: list[bytes], rest_size: int, record_bytes: int) -> TextRecords:
    """With the rest of the last sequence, whose pieces are then let go."""
    size = len(records.sequences[-1]) + rest_size
    if size > record_bytes:
        records.oversize[len(records.names) - 1] = size
        records.sequences[-1] = b""
    else:
        records.sequences[-1] = b"".join([records.sequences[-1], *rest])
    rest.clear()
    return records


def parse_fastq(blocks: Iterable[bytes], record_bytes: int, path: str) -> Iterator[TextRecords]:
    """The records that end in each block."""
    pending: list[bytes] = []
    size, tried, line = 0, 0, 1
    for block in itertools.chain(blocks, [None]):
        is_last = block is None
        pending.append(block or b"")
        size += len(pending[-1])
        if not is_last and size < 2 * tried:
            continue  # a record of many blocks is not parsed again for each
        *lines, rest = b"".join(pending).split(b"\n")
        records, used = _four_line_records(path, lines, line) or _any_records(path, lines, line, is_last)
        line += used
        _check_names(path, records)
        pending = [b"\n".join([*lines[used:], rest])]
        size = tried = len(pending[0])
        # Qualities may begin with @ or + too, but are no longer than the bases before them.
        if len(rest) > MAX_LINE_BYTES + size - len(rest) and rest.lstrip()[:1] in (b"", b"@", b"+"):
            raise line_too_long(path, line + len(lines) - used)
        if size > record_bytes:
            raise DataError(
                f"{path}: the record at line {line} has not ended after {size:,} bytes, which is above the limit "
                f"of {record_bytes:,} for a record. Mend the file there."
            )
        if records.names:
            yield records


def _check_names(path: str, records: TextRecords) -> None:
    if max(map(len, records.names), default=0) > MAX_LINE_BYTES:
        sizes = list(map(len, records.names))
        raise line_too_long(path, records.lines[sizes.index(max(sizes))])


def _four_line_records(path: str, lines: list[bytes], line: int) -> tuple[TextRecords, int] | None:
    """The usual form, with no Python per record, and the lines that it took. None if these have another."""
    used = len(lines) // 4 * 4
    headers, sequences, pluses, qualities = (lines[first:used:4] for first in range(4))
    header_text, plus_text = b"\n" + b"\n".join(headers), b"\n" + b"\n".join(pluses)
    letters = b"".join([*sequences, *qualities])
    if (
        not used
        or header_text.count(b"\n@") != len(headers)
        or plus_text.count(b"\n+") != len(headers)
        or list(map(len, sequences)) != list(map(len, qualities))
        or not letters.isascii()
        or any(space in letters for space in _SPACE)
    ):
        return None
    names = list(map(bytes.strip, header_text.split(b"\n@")[1:]))
    starts = range(line, line + used, 4)
    if len(plus_text) > 2 * len(pluses) and plus_text.replace(b"\n+", b"\n@") != header_text:
        for name, plus, start in zip(names, pluses, starts):
            _check_plus_line(path, name, plus, start + 2)
    return TextRecords(names, sequences, qualities, starts), used


def _check_plus_line(path: str, name: bytes, plus: bytes, line: int) -> None:
    """A `+` line may repeat its read's name. With another name, lines between the two have been lost."""
    shorter, longer = sorted([first_word(name), first_word(plus.partition(b"+")[2])], key=len)
    # Some tools add a barcode or a mate's number to only one of the two.
    if not shorter or (longer.startswith(shorter) and not longer[len(shorter) :][:1].isalnum()):
        return
    raise DataError(
        f"{path} line {line}: {plus[:60]!r} does not belong to the read {name[:60]!r}. The file seems damaged: "
        "copy or download it again. If its reads were renamed, leave a bare + on these lines."
    )


def _any_records(path: str, lines: list[bytes], line: int, is_last: bool) -> tuple[TextRecords, int]:
    """Wrapped records, blank lines and stray spaces. Also returns how many lines the whole records took."""
    starts: list[int] = []
    records = TextRecords(lines=starts)
    rows = [_without_spaces(row) for row in lines]
    at = 0
    while at < len(rows):
        is_preamble = line == 1 and not starts and rows[at].startswith((b";", b"#"))
        if not rows[at] or is_preamble:
            at += 1
            continue
        if not rows[at].startswith(b"@"):
            raise DataError(
                f"{path} line {line + at}: {lines[at][:30]!r} should begin a FASTQ record with '@'. The record "
                "before it may have more or fewer qualities than bases. Mend the file there."
            )
        plus = next((i for i in range(at + 1, len(rows)) if rows[i].startswith((b"+", b"@"))), len(rows))
        if plus == len(rows) and is_last:
            raise DataError(
                f"{path} is cut short in the record at line {line + at}. Copy or download it again."
            )
        if plus < len(rows) and rows[plus].startswith(b"@"):
            raise DataError(
                f"{path} line {line + at}: this FASTQ record has no '+' line. Mend the file there."
            )
        sequence = b"".join(rows[at + 1 : plus])
        end = _end_of_qualities(rows, plus + 1, len(sequence))
        if end >= len(rows) - 4 and not is_last:
            break  # only the next lines can tell where it ends
        name = lines[at].partition(b"@")[2].strip()
        _check_plus_line(path, name, lines[plus], line + plus)
        starts.append(line + at)
        records.names.append(name)
        records.sequences.append(sequence)
        records.qualities.append(b"".join(rows[plus + 1 : end]))
        at = end
    return records, at


def _end_of_qualities(rows: list[bytes], start: int, wanted: int) -> int:
    """'@' is a quality too. It begins the next record only where it cannot be the rest of this one."""
    end, size = start, 0
    while size < wanted and end < len(rows):
        is_too_long = size > 0 and size + len(rows[end]) > wanted
        if rows[end].startswith(b"@") and (is_too_long or _begins_record(rows, end)):
            break
        size += len(rows[end])
        end += 1
    return end


def _begins_record(rows: list[bytes], at: int) -> bool:
    """Whether a line is followed by a sequence and a '+' line."""
    following = [row for row in rows[at + 1 : at + 5] if row]
    if len(following) < 2 or following[0].startswith((b"@", b"+")):
        return False
    return following[1] in (b"+", b"+" + rows[at][1:])
