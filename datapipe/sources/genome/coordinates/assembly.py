"""The chromosomes of a genome, and checking that another file means the same ones."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError

_LISTED_NAMES = 8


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

    def check_names(self, path: str, names: Collection[str]) -> None:
        """Raises if the file `path` spells a chromosome differently, or has none of this genome's."""
        for name in names:
            if name in self.numbers:
                continue
            spelling = self.spelling_of(name)
            if spelling is not None and spelling not in names:
                raise DataError(
                    f"{path} has a chromosome {name}, which {self.path} spells {spelling}. Rename the "
                    f"chromosomes in one of the two files{_renaming_example(spelling, name)}."
                )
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


def _renaming_example(in_fasta: str, wanted: str) -> str:
    if wanted == f"chr{in_fasta}":
        script = "s/^>/>chr/"
    elif in_fasta == f"chr{wanted}":
        script = "s/^>chr/>/"
    else:
        return ""
    return f"; for the genome: gzip -dcf OLD | sed '{script}' > NEW.fa"
