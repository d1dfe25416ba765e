"""The chromosomes of a genome, and checking that another file means the same ones."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError

_LISTED_NAMES = 8
_MOST_RENAMED = 100


def list_names(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    names = list(names)
    listed = ", ".join(names[:_LISTED_NAMES])
    return listed if len(names) <= _LISTED_NAMES else f"{listed} and {len(names) - _LISTED_NAMES:,} more"


def _bare_name(name: str) -> str:
    """The same for the usual spellings of one chromosome: `chr1`, `Chr01` and `1`, or `chrM` and `MT`."""
    bare = re.sub(r"^(chromosome|chrom|chr)?[_-]?0*", "", name.lower())
    return "m" if bare in ("mt", "mito") else bare


@dataclass(frozen=True)
class Assembly:
    """The chromosomes of a FASTA file, in its order. A chromosome's *number* is its place in that order.

    A *genome position* counts the bases of all chromosomes laid end to end.
    """

    path: str
    names: tuple[str, ...]
    lengths: tuple[int, ...]

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def offsets(self) -> np.ndarray:
        """The genome position at which each chromosome starts, and then the size of the genome."""
        return offsets_of(np.array(self.lengths, np.int64))

    @cached_property
    def _by_bare_name(self) -> dict[str, str]:
        return {_bare_name(name): name for name in self.names}

    def spelling_of(self, name: str) -> str | None:
        """This genome's name for a chromosome that is called `name` elsewhere."""
        return self._by_bare_name.get(_bare_name(name))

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
                f"{path} shares no chromosome with {self.path}: it has {list_names(names)}, and the genome "
                f"has {list_names(self.names)}. Use the genome that the file was made from, or rename the "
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
