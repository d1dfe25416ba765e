"""Opening an input, as bytes or as text: compressed or not, with any line ends and byte-order marks."""

import codecs
import contextlib
import io
import os
from collections.abc import Generator, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import IO, Any

from xopen import xopen

from datapipe.errors import DataError
from datapipe.storage import BlockFile, Stat, is_remote, store_for

_known: ContextVar[Mapping[str, Stat]] = ContextVar("known", default=MappingProxyType({}))
_BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 16 << 20  # of a table's line or a sequence's header
# A line end, a byte-order mark or a no-break space may straddle two blocks.
_UNFINISHED = (b"", b"\r", b"\xef", b"\xef\xbb", b"\xc2")
_BGZF_FLAGS, _BGZF_FIELD = b"\x1f\x8b\x08\x04", b"BC\x02\x00"
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


@contextlib.contextmanager
def opening_as(path: str, stat: Stat) -> Iterator[None]:
    """Within the block, this thread opens a remote file without asking its store for the size again."""
    token = _known.set({path: stat})
    try:
        yield
    finally:
        _known.reset(token)


def stat_of(path: str) -> Stat | None:
    """What `opening_as` has said of a remote file, or else what its store says."""
    return (_known.get().get(path) if is_remote(path) else None) or store_for(path).stat(path)


class WatchedFile(io.RawIOBase):
    """A local or remote file to read. It has no name, so that no library takes its format from one.

    It remembers when its disk or store failed. Libraries that read through a file report that failure and a damaged
    file in the same way. Only the first may pass, and so it must never be blamed on the file.
    """

    _file: io.RawIOBase | None = None

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = BlockFile(path, _known.get().get(path)) if is_remote(path) else io.FileIO(path)
        self._failure: OSError | None = None

    def raise_failure(self) -> None:
        """Raises the error of the last read that failed, if any has."""
        if self._failure is not None:
            raise self._failure

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert self._file
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int | None:
        assert self._file
        try:
            return self._file.readinto(buffer)
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = self._path
            self._failure = error
            raise

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


@contextlib.contextmanager
def open_decompressed(path: str) -> Iterator[IO[bytes]]:
    """The bytes of a local or remote file, unpacked if it is gzip, bgzip, bzip2, xz or zstd, whatever its name.

    Reading raises DataError if the file is damaged, and OSError if the disk or the store fails.
    """
    with WatchedFile(path) as raw:
        file = io.BufferedReader(raw)
        _check_bgzip_end(file, path)
        with xopen(file, "rb", threads=0) as unpacked:
            yield io.BufferedReader(_Unpacked(unpacked, raw, path))


class _Unpacked(io.RawIOBase):
    """Each decompressor has errors of its own. Whatever it raises while the file can be read is damage."""

    def __init__(self, unpacked: Any, raw: WatchedFile, path: str) -> None:
        self._unpacked, self._raw, self._path = unpacked, raw, path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._unpacked.readinto(buffer)
        except MemoryError:
            raise
        except Exception as error:
            self._raw.raise_failure()
            raise _damaged(self._path, error) from error


def _damaged(path: str, error: Exception) -> DataError:
    return DataError(f"{path} is cut short or damaged ({error}). Copy or download it again.")


def _check_bgzip_end(file: IO[bytes], path: str) -> None:
    """A bgzip file that is cut between two blocks is sound as gzip. Only its missing last block tells."""
    head = file.read(16)
    file.seek(0)
    if (head[:4], head[12:16]) != (_BGZF_FLAGS, _BGZF_FIELD):
        return
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - len(_BGZF_END), 0))
    if file.read() != _BGZF_END:
        raise DataError(
            f"{path} is cut short: it lacks the end-of-file block of bgzip. Copy or download it again. If you "
            "know that it is whole, unpack it with gzip -d."
        )
    file.seek(0)


def text_blocks(path: str, size: int = _BLOCK_BYTES) -> Generator[bytes, None, None]:
    """The file as UTF-8 with `\\n` for every line end, in blocks of about `size` bytes.

    A block may end anywhere in a line. The last ends with a line end that is added, so a file that has its
    own gains a blank line.
    """
    with open_decompressed(path) as opened:
        start = opened.read(2)
        blocks = _blocks(start, opened, size)
        if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            blocks = _from_utf16(blocks, path)
        held = b""
        for block in blocks:
            block = held + block
            cut = len(block) - max(len(end) for end in _UNFINISHED if block.endswith(end))
            block, held = block[:cut], block[cut:]
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            # Files that were joined with `cat` have byte-order marks inside, too.
            yield block if block.isascii() else block.replace(codecs.BOM_UTF8, b"")
        yield held.replace(b"\r", b"") + b"\n"


def _blocks(start: bytes, file: IO[bytes], size: int) -> Iterator[bytes]:
    block = start + file.read(size)
    while block:
        yield block
        block = file.read(size)


def _from_utf16(blocks: Iterator[bytes], path: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(blocks, "utf-16"):
            yield text.encode()
    except UnicodeError as error:
        raise _damaged(path, error) from error


def line_too_long(path: str, number: int) -> DataError:
    return DataError(
        f"{path} line {number} is longer than the limit of {MAX_LINE_BYTES:,} bytes. Shorten it, or restore the "
        "file's line ends."
    )


def text_lines(path: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, without its line end, after its number. The first line is number 1.

    A line of more than `MAX_LINE_BYTES` raises DataError.
    """
    number, rest = 0, b""
    for block in text_blocks(path):
        *lines, rest = (rest + block).split(b"\n")
        if len(lines[0] if lines else rest) > MAX_LINE_BYTES:  # the others lie within one block
            raise line_too_long(path, number + 1)
        for line in lines:
            number += 1
            if line.strip():
                yield number, line.decode(errors="replace")
