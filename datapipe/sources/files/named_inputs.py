"""The inputs that a user names, and which of their files each split reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from datapipe.errors import UsageError
from datapipe.sources import paths, split_words
from datapipe.sources.file_formats import format_of
from datapipe.sources.hdf5.marked_splits import names_of
from datapipe.sources.syntax import FieldSpec


@dataclass
class NamedInputs:
    """`patterns` are paths, URLs or globs, which may hold `{split}`. `splits` are those asked for, if any."""

    patterns: list[str]
    splits: list[str]
    _expanded: dict[tuple[str, ...], list[str]] = field(default_factory=dict)

    @property
    def has_splits_in_names(self) -> bool:
        return all("{split}" in pattern for pattern in self.patterns)

    @property
    def first_files(self) -> list[str]:
        return self.files_of((self.splits or ["train"])[0])

    def files_of(self, split: str) -> list[str]:
        filled = tuple(pattern.replace("{split}", split) for pattern in self.patterns)
        if filled not in self._expanded:
            self._expanded[filled] = paths.expand(filled)
        return self._expanded[filled]

    def _lists(self, specs: Sequence[FieldSpec]) -> tuple[list[str], list[str]]:
        """The splits that the first file lists and the usual ones among them, unless `{split}` tells them apart."""
        if self.has_splits_in_names or _have_splits(specs) or format_of(self.first_files[0]) != "HDF5":
            return [], []
        return names_of(self.first_files[0])

    def listed_splits(self, specs: Sequence[FieldSpec]) -> list[str]:
        """Those to keep if none is asked for. Lists of held-out records alone do not say what the rest is."""
        usual = self._lists(specs)[1]
        return [] if all(split.lower() in split_words.HELD_OUT for split in usual) else usual

    def are_marked(self, specs: Sequence[FieldSpec], splits: list[str]) -> bool:
        """Whether the files' own lists tell these splits apart. Raises if nothing does."""
        if not splits or self.has_splits_in_names or _have_splits(specs):
            return False
        if not set(self._lists(specs)[0]).isdisjoint(splits):
            return True
        if len(splits) > 1:
            raise UsageError(
                f"The splits {', '.join(splits)} would hold the same records. Write {{split}} in the fields' "
                "paths or in every input's name, or divide the records with --holdout."
            )
        return False


def _have_splits(specs: Sequence[FieldSpec]) -> bool:
    return any(spec.in_split("") != spec for spec in specs)
