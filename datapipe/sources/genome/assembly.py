"""A genome's FASTA file: its chromosomes, its runs of N, and a copy in which any window is one read.

A gzipped file cannot be read from the middle, and an index beside a file may be missing or stale. So every
file is read from start to end, and workers read from a copy that holds one base id for each genome position.
"""

import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from datapipe._core.base_ids import INVALID, UNKNOWN, N, letter_table
from datapipe._core.notices import some
from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError
from datapipe.format.genomes import bare_name
from datapipe.sources.fastx.parsers import fasta_pieces
from datapipe.sources.streams import text_blocks

_MOST_RENAMED = 100
# As UCSC names a chromosome's other haplotypes, patches and unplaced parts, and as Ensembl names its haplotypes.
_CONTIG_OF_CHROMOSOME = re.compile(r"([^_]+)_.*(?:_alt|_fix|_hap\d+|random)|(?:CHR_)?HSCHR([0-9XY]+)_.*")
# A gap would shift every coordinate. The copy keeps the marks apart from N, so that the windows can count them.
_ID_OF_LETTER = letter_table(UNKNOWN)


@dataclass(frozen=True)
class Assembly:
    """The chromosomes of a FASTA file, in its order. A chromosome's *number* is its place in that order.

    A *genome position* counts the bases of all chromosomes laid end to end.

    Attributes:
        checksums: of each chromosome's base ids. They are known only where the file was read.
    """

    path: str
    names: tuple[str, ...]
    lengths: tuple[int, ...]
    checksums: tuple[int, ...] = ()

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def offsets(self) -> np.ndarray:
        """The genome position at which each chromosome starts, and then the size of the genome."""
        return offsets_of(np.array(self.lengths, np.int64))

    @cached_property
    def _by_bare_name(self) -> dict[str, str]:
        return {bare_name(name): name for name in self.names}

    @cached_property
    def parents(self) -> dict[int, int]:
        """For each contig whose name says that it belongs to a chromosome, that chromosome."""
        parents = {}
        for number, name in enumerate(self.names):
            match = _CONTIG_OF_CHROMOSOME.fullmatch(name)
            parent = match and self.spelling_of(match[1] or match[2])
            if parent:
                parents[number] = self.numbers[parent]
        return parents

    def spelling_of(self, name: str) -> str | None:
        """This genome's name for a chromosome that is called `name` elsewhere."""
        return self._by_bare_name.get(bare_name(name))

    def check_names(self, path: str, names: Collection[str], is_bed: bool = False) -> None:
        """Raises if the file `path` spells a chromosome differently, or has none of this genome's."""
        spellings = {name: self.spelling_of(name) for name in names if name not in self.numbers}
        ours = {name: spelling for name, spelling in spellings.items() if spelling and spelling not in names}
        if ours:
            name, spelling = next(iter(ours.items()))
            # A bigWig is hard to change, so there it is the genome that gets the other names.
            if is_bed:
                remedy = _renaming("the BED file", "", ours)
            else:
                remedy = _renaming("the genome", ">", {new: old for old, new in ours.items()})
            raise DataError(f"{path} has a chromosome {name}, which {self.path} spells {spelling}. {remedy}")
        if names and not any(name in self.numbers for name in names):
            raise DataError(
                f"{path} shares no chromosome with {self.path}: it has {some(names)}, and the genome "
                f"has {some(self.names)}. Use the genome that the file was made from, or rename the "
                "chromosomes in one of the two."
            )

    def check_lengths(self, path: str, lengths: Mapping[str, int]) -> None:
        """Raises if the file `path` gives a chromosome another length than this genome does."""
        for name, length in lengths.items():
            if name in self.numbers and length != self.lengths[self.numbers[name]]:
                raise DataError(
                    f"{name} has {length:,} bases in {path} and {self.lengths[self.numbers[name]]:,} in "
                    f"{self.path}, so the two are of different assemblies. Use the genome that the track was "
                    "made from, or a track that was made from this genome."
                )


def _renaming(file: str, mark: str, new_names: Mapping[str, str]) -> str:
    """Advice with a command that renames the chromosomes of a file, in which `mark` stands before each name."""
    advice = f"Rename the chromosomes in {file}"
    if len(new_names) > _MOST_RENAMED or not all(re.fullmatch(r"[\w.-]+", name) for name in new_names):
        return f"{advice}."
    gain_chr = [old for old, new in new_names.items() if new == f"chr{old}"]
    lose_chr = [new for old, new in new_names.items() if old == f"chr{new}"]
    rules = [(f"({'|'.join(gain_chr)})", r"chr\1")] if gain_chr else []
    rules += [(f"chr({'|'.join(lose_chr)})", r"\1")] if lose_chr else []
    rules += [
        (f"({old})", new) for old, new in new_names.items() if old not in gain_chr and new not in lose_chr
    ]
    script = "; ".join(rf"s/^{mark}{old}([[:space:]]|$)/{mark}{new}\2/" for old, new in rules)
    return f"{advice}, as with: gzip -dcf OLD | sed -E '{script}' > NEW"


class Locus(NamedTuple):
    """The bases from `start` to `end` of the chromosome with the number `chromosome`."""

    chromosome: int
    start: int
    end: int


class _Piece(NamedTuple):
    """The base ids of a chromosome from `start` on."""

    name: str
    start: int
    ids: bytes


def scan_fasta(path: str, least_gap: int) -> tuple[Assembly, list[Locus]]:
    """The chromosomes, and the contigs: the stretches between runs of at least `least_gap` N."""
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
    contigs = []
    for number, (name, length) in enumerate(lengths.items()):
        edges = [edge for run in gaps[name] if run[1] - run[0] >= least_gap for edge in run]
        edges = [0, *edges, length]
        contigs += [Locus(number, start, end) for start, end in zip(edges[::2], edges[1::2]) if start < end]
    return Assembly(path, tuple(lengths), tuple(lengths.values()), tuple(checksums.values())), contigs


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
