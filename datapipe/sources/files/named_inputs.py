"""The inputs that a user names, and which of their files each split reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from datapipe.errors import UsageError
from datapipe.sources import paths
from datapipe.sources.file_formats import format_of
from datapipe.sources.hdf5.marked_splits import split_names_of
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

    def are_marked(self, specs: Sequence[FieldSpec], splits: list[str]) -> bool:
        """Whether the files' own lists tell these splits apart. Raises if nothing does."""
        if not splits or self.has_splits_in_names or any(spec.in_split("") != spec for spec in specs):
            return False
        first = self.first_files[0]
        if format_of(first) == "HDF5" and not set(split_names_of(first)).isdisjoint(splits):
            return True
        if len(splits) > 1:
            raise UsageError(
                f"The splits {', '.join(splits)} would hold the same records. Write {{split}} in the fields' "
                "paths or in every input's name, or divide the records with --holdout."
            )
        return False
