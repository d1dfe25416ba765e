"""Keeping the splits that the inputs have already: held-out records never reach training unasked."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence

from datapipe.errors import DataError
from datapipe.sources import split_words
from datapipe.sources.files.describing import DescribedFile
from datapipe.sources.hdf5.marked_splits import Runs

_MOST_SHOWN = 8


def check_names(paths: Sequence[str]) -> None:
    """For inputs that go to `train` only because no split was named."""
    home = posixpath.dirname(posixpath.commonprefix(list(paths)))
    pair = split_words.parted([path.removeprefix(home).lstrip("/") for path in paths])
    if pair:
        raise DataError(
            f"{pair[0]} and {pair[1]} seem to be of different splits, and both would go to train. To keep them "
            "apart, write {split} in the inputs' names and give each --split. To join them, give --split train."
        )


class OwnSplits:
    """Checks each file against the splits that it lists or names.

    Args:
        are_marked: whether each split has only the records that the files list for it.
        are_named: whether the splits were asked for or found, and are not `train` for want of any.
    """

    def __init__(self, are_marked: bool, are_named: bool) -> None:
        self._are_marked, self._are_named = are_marked, are_named
        self._taken: dict[str, dict[str, Runs]] = defaultdict(dict)
        self._counts: dict[str, int] = {}

    def add(self, described: DescribedFile) -> None:
        file, info = described.file, described.info
        if self._are_marked:
            self._taken[file.path][file.split], self._counts[file.path] = file.runs or [], info.count or 0
            return
        held_out = [split for split in info.marked_runs if split.lower() in split_words.HELD_OUT]
        if held_out and file.split.lower() in split_words.TRAINING:
            flags = " ".join(f"--split {split}" for split in list(info.marked_runs)[:_MOST_SHOWN])
            raise DataError(
                f"{file.path} lists records for {held_out[0]}, which would go to {file.split}. Convert it apart "
                f"from files that list none, and choose from: {flags}. Or take every record with --split all."
            )
        if info.parted_groups and not self._are_named:
            first, second = info.parted_groups
            raise DataError(
                f"{file.path}: /{first} and /{second} seem to be of different splits, and both would go to train. "
                "To keep them apart, write {split} in the fields' paths and give each --split. To join them, "
                "give --split train."
            )

    def finish(self) -> Iterator[str]:
        """Raises if a file lists a record both for training and as held out, and gives the notices."""
        for path, runs_of in self._taken.items():
            for ours, theirs in itertools.permutations(runs_of, 2):
                both = runs_of[ours] + runs_of[theirs]
                shared = sum(stop - start for start, stop in both) - _covered(both)
                if shared and split_words.parted([ours, theirs]):
                    raise DataError(
                        f"{path} lists {shared:,} of its records for both {ours} and {theirs}. Mend the lists, or "
                        "name only one of the two with --split."
                    )
            left = self._counts[path] - _covered([run for runs in runs_of.values() for run in runs])
            notice = f"Each split has the records that {path} lists for it."
            yield f"{notice} {left:,} are in none of these, and are left out." if left else notice


def _covered(runs: Runs) -> int:
    """How many rows lie in any of these runs."""
    count, reached = 0, 0
    for start, stop in sorted(runs):
        count += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return count
