"""Parsing FASTA and FASTQ from blocks of text.

The parsers are ours because the usual libraries refuse blank lines, wrapped FASTQ and byte-order marks.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from datapipe.errors import DataError
from datapipe.sources.streams import MAX_LINE_BYTES, line_too_long

SPACE = b" \t\n\v\f"
_NO_BREAK_SPACE = "\u00a0".encode()
_INDENTED_HEADER = re.compile(rb"\n[ \t]+>")
_LONGEST_OVERSIZE_NAME = 1000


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


def without_spaces(text: bytes) -> bytes:
    if not text.isascii():
        text = text.replace(_NO_BREAK_SPACE, b"")
    return text.translate(None, SPACE)


def first_word(name: bytes) -> bytes:
    words = name.split(maxsplit=1)
    return words[0] if words else b""


def fragment_of(name: bytes) -> bytes:
    """What the two mates of a pair have in common: a name's first word, without `/1` or `/2`."""
    word = first_word(name)
    return word[:-2] if word.endswith((b"/1", b"/2")) else word


def parse_fasta(blocks: Iterable[bytes], record_bytes: int, path: str) -> Iterator[TextRecords]:
    """The records that end in each block. One with more than `record_bytes` of text is not held."""
    pending = _PendingText(record_bytes)
    pending.add(b"\n")  # so that every header follows a line end
    for block in _with_short_headers(blocks, path):
        if b">" not in block:
            pending.add(block)
            continue
        text = pending.take_last_line() + block
        if b" >" in text or b"\t>" in text:
            text = _INDENTED_HEADER.sub(b"\n>", text)
        first_header, last_header = text.find(b"\n>"), text.rfind(b"\n>")
        if first_header < 0:
            pending.add(text)
            continue
        pending.add(text[:first_header])
        records = pending.finish(text[first_header:last_header])
        if records.names:
            yield records
        pending.add(text[last_header:])
    records = pending.finish(b"")
    if records.names:
        yield records


def _with_short_headers(blocks: Iterable[bytes], path: str) -> Iterator[bytes]:
    """The same blocks. Only a line of letters may have any length, since it can hold a whole chromosome."""
    line, start, size = 1, b"", 0  # of the line that the last block ended in
    for block in blocks:
        end = block.find(b"\n")
        start = start or block[: len(block) if end < 0 else end].lstrip()[:1]
        size += len(block) if end < 0 else end
        if size > MAX_LINE_BYTES and start in (b"", b">", b";"):
            raise line_too_long(path, line)
        if end >= 0:
            rest = block[block.rfind(b"\n") + 1 :]
            line, start, size = line + block.count(b"\n"), rest.lstrip()[:1], len(rest)
        yield block


class _PendingText:
    """The text of the record whose end has not come yet, from the line end before its header."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: list[bytes] = []
        self._size = 0
        self._line = 0  # the line ends before this text
        self._dropped_lines = 0

    def add(self, text: bytes) -> None:
        self._size += len(text)
        self._pieces.append(text)
        if self._size > self._limit and len(self._pieces) > 2:
            # Its start has the name, and its end may begin the next header's line.
            self._dropped_lines += sum(piece.count(b"\n") for piece in self._pieces[2:-2])
            del self._pieces[2:-2]

    def take_last_line(self) -> bytes:
        """Removes the last line if it is blank so far, since a header may be about to begin on it."""
        taken = b""
        while self._pieces and not self._pieces[-1].strip(b" \t"):
            taken = self._pieces.pop() + taken
        if self._pieces and self._pieces[-1].rstrip(b" \t").endswith(b"\n"):
            kept, line_end, spaces = self._pieces[-1].rpartition(b"\n")
            self._pieces[-1], taken = kept, line_end + spaces + taken
        self._size -= len(taken)
        return taken

    def finish(self, following: bytes) -> TextRecords:
        """This record, and the whole ones in the text that follows it."""
        text = b"".join(self._pieces)
        oversize = {}
        if self._size > self._limit and text.startswith(b"\n>"):
            oversize[0] = self._size
            self._dropped_lines += text.count(b"\n") - 1
            text = b"\n" + text[1:_LONGEST_OVERSIZE_NAME].partition(b"\n")[0]
        # Only the first text has a preamble, of comments and blank lines.
        preamble, *entries = (text + following).split(b"\n>")
        line, lines = self._line + preamble.count(b"\n"), []
        records = TextRecords(oversize=oversize)
        for entry in entries:
            lines.append(line + 1)
            line += entry.count(b"\n") + 1 + self._dropped_lines
            self._dropped_lines = 0
            name, _, sequence = entry.partition(b"\n")
            if b";" in sequence:
                sequence = b"".join(row for row in sequence.split(b"\n") if not row.startswith(b";"))
            records.names.append(name.strip())
            records.sequences.append(without_spaces(sequence))
        records.lines = lines
        self._pieces, self._size, self._line = [], 0, line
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
        or any(space in letters for space in SPACE)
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
    rows = [without_spaces(row) for row in lines]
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
