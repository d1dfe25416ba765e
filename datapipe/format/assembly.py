"""The chromosomes of a genome, and whether another file's names and lengths fit them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datapipe._core.notices import some
from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError
from datapipe.format.genomes import bare_name

_MOST_RENAMED = 100
# As UCSC names a chromosome's other haplotypes, patches and unplaced parts, and as Ensembl names its haplotypes.
_CONTIG_OF_CHROMOSOME = re.compile(r"([^_]+)_.*(?:_alt|_fix|_hap\d+|random)|(?:CHR_)?HSCHR([0-9XY]+)_.*")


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
                remedy = renaming("the BED file", "", ours)
            else:
                remedy = renaming("the genome", ">", {new: old for old, new in ours.items()})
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


def renaming(file: str, mark: str, new_names: Mapping[str, str]) -> str:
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
