"""A genome's FASTA file: its chromosomes, its runs of N, and a copy in which any window is one read.

A gzipped file cannot be read from the middle, and an index beside a file may be missing or stale. So every
file is read from start to end, and workers read from a copy that holds one base id for each genome position.
"""

import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from datapipe._core.base_ids import INVALID, UNKNOWN, N, letter_table
from datapipe.errors import DataError
from datapipe.format.assembly import Assembly, Locus
from datapipe.sources.fastx.parsers import fasta_pieces
from datapipe.storage.streams import text_blocks

# A gap would shift every coordinate. The copy keeps the marks apart from N, so that the windows can count them.
_ID_OF_LETTER = letter_table(UNKNOWN)


class _Piece(NamedTuple):
    """The base ids of a chromosome from `start` on."""

    name: str
    start: int
    ids: bytes


def scan_fasta(path: str, least_gap: int) -> tuple[Assembly, list[Locus]]:
    """The chromosomes, and their gaps in order: the runs of at least `least_gap` N."""
    lengths: dict[str, int] = {}
    checksums: dict[str, int] = {}
    gaps: dict[str, list[list[int]]] = {}
    for name, start, ids in _pieces(path):
        lengths[name] = start + len(ids)
        checksums[name] = zlib.crc32(ids, checksums.get(name, 0))
        runs = gaps.setdefault(name, [])
        for run_start, run_end in _runs_of_n(ids, least_gap):
            if runs and runs[-1][1] == start + run_start:
                runs[-1][1] = start + run_end
            else:
                runs.append([start + run_start, start + run_end])
    if not any(lengths.values()):
        raise DataError(f"{path} has no bases. Name the genome's FASTA file.")
    long_gaps = [
        Locus(number, start, end)
        for number, runs in enumerate(gaps.values())
        for start, end in runs
        if end - start >= least_gap
    ]
    return Assembly(path, tuple(lengths), tuple(lengths.values()), tuple(checksums.values())), long_gaps


def copy_base_ids(path: str, file: IO[bytes]) -> None:
    """Writes the base ids of all chromosomes, end to end."""
    for piece in _pieces(path):
        file.write(piece.ids)


def _runs_of_n(ids: bytes, least_gap: int) -> list[list[int]]:
    """The runs that are long enough, and those at either end, which may go on in the next piece."""
    if N not in ids:
        return []
    is_n = np.frombuffer(ids, np.uint8) == N
    runs = np.flatnonzero(np.diff(is_n, prepend=False, append=False)).reshape(-1, 2)
    starts, ends = runs.T
    return runs[(ends - starts >= least_gap) | (starts == 0) | (ends == len(ids))].tolist()


def _pieces(path: str) -> Iterator[_Piece]:
    name, position = "", 0
    names: set[str] = set()
    for letters, records in fasta_pieces(text_blocks(path), path, comments=b";#"):
        if letters and not name:
            raise DataError(
                f"{path} is not FASTA: it begins with {letters[:24]!r}, and not with '>'. Name the "
                "genome's FASTA file. A .2bit file is converted by twoBitToFa."
            )
        if letters:
            yield _Piece(name, position, _ids_of(letters, name, position, path))
            position += len(letters)
        for header, sequence in zip(records.names, records.sequences):
            name, position = _name_in(header, path), len(sequence)
            if name in names:
                raise DataError(f"{path} has two sequences named {name}. Remove or rename one.")
            names.add(name)
            yield _Piece(name, 0, _ids_of(sequence, name, 0, path))


def _ids_of(letters: bytes, name: str, position: int, path: str) -> bytes:
    ids = letters.translate(_ID_OF_LETTER)
    wrong = ids.find(INVALID)
    if wrong >= 0:
        letter = repr(letters[wrong : wrong + 1]).removeprefix("b")
        raise DataError(
            f"{path}: {letter} at position {position + wrong:,} of {name} is not a base. A genome has "
            "A, C, G, T, N and the IUPAC codes: correct the file, or name another."
        )
    return ids


def _name_in(header: bytes, path: str) -> str:
    """The first word. The description after it may be in any encoding."""
    words = header.decode(errors="surrogateescape").split(maxsplit=1)
    if not words:
        raise DataError(f"{path} has a '>' line without a name. Give every chromosome a name.")
    try:
        words[0].encode()
    except UnicodeError:
        raise DataError(
            f"{path}: the name in {header[:40]!r} is not UTF-8. Rename the chromosome, or convert the file, as "
            "with: gzip -dcf OLD | iconv -f latin1 -t utf-8 > NEW"
        ) from None
    return words[0]
