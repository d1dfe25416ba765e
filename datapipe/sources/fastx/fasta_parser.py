"""Parsing FASTA from blocks of text."""

import re
from collections.abc import Iterable, Iterator

from datapipe.sources.fastx.text_records import TextRecords, without_spaces
from datapipe.sources.text import MAX_LINE_BYTES, line_too_long

_INDENTED_HEADER = re.compile(rb"\n[ \t]+>")
_LONGEST_OVERSIZE_NAME = 1000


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
