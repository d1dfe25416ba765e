"""Parsing FASTQ from blocks of text."""

import itertools
from collections.abc import Iterable, Iterator

from datapipe.errors import DataError
from datapipe.sources.fastx.text_records import SPACE, TextRecords, first_word, without_spaces
from datapipe.sources.text import MAX_LINE_BYTES, line_too_long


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
