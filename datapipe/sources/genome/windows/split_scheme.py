"""How a genome is divided into splits: whole chromosomes by name, and blocks of the rest by a seeded draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from datapipe._core.checks import check_int, did_you_mean
from datapipe._core.hashing import derive, permutation
from datapipe.errors import DataError, UsageError
from datapipe.sources.genome.coordinates.assembly import Assembly, list_names

TRAIN = "train"
MAX_SPLITS = 100
UNDECIDED = -1
# With this many blocks in the smallest split, every split comes within about 5% of its share.
BLOCKS_PER_SPLIT = 20


@dataclass(frozen=True)
class SplitScheme:
    """With no option set, everything goes to train.

    Attributes:
        assign: the chromosomes of each split that is given by name.
        holdout: the share of the other chromosomes that goes to each held-out split.
        folds: in place of `holdout` and train, the number of equal splits.
        by_name: whether the fourth column of the intervals names each one's split.
    """

    assign: Mapping[str, Sequence[str]] = field(default_factory=dict)
    holdout: Mapping[str, float] = field(default_factory=dict)
    folds: int | None = None
    by_name: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.folds is not None and check_int("--folds", self.folds, minimum=2) > MAX_SPLITS:
            raise UsageError(f"--folds can be at most {MAX_SPLITS}, not {self.folds}.")
        if self.folds and self.holdout:
            raise UsageError("--folds and --holdout both divide the genome by shares. Use one of them.")
        if self.by_name and (self.assign or self.holdout or self.folds):
            raise UsageError(
                "--split-by names every window's split. Leave out --assign, --holdout and --folds."
            )
        if TRAIN in self.holdout:
            raise UsageError("train gets whatever is not held out. Leave it out of --holdout.")
        for name in self.assign:
            if name != TRAIN and name in self.shares:
                raise UsageError(
                    f"The split {name} is both assigned and drawn. Give one of them another name."
                )

    @property
    def shares(self) -> dict[str, float]:
        """The splits that the unassigned chromosomes are divided among."""
        if self.folds:
            return {f"fold{number}": 1 / self.folds for number in range(self.folds)}
        return {TRAIN: 1 - sum(self.holdout.values()), **dict(sorted(self.holdout.items()))}

    @property
    def names(self) -> list[str]:
        """All splits. A split's number is its place here."""
        return list(dict.fromkeys([*self.shares, *self.assign]))

    def splits_of_chromosomes(self, assembly: Assembly) -> np.ndarray:
        """The number of each chromosome's split, or UNDECIDED where it is left to the draw."""
        splits = np.full(len(assembly.names), UNDECIDED if len(self.shares) > 1 else 0)
        for split, chromosomes in self.assign.items():
            for name in chromosomes:
                if name not in assembly.numbers:
                    spelling = assembly.spelling_of(name)
                    hint = (
                        f" There it is spelled {spelling}."
                        if spelling
                        else did_you_mean(name, assembly.names)
                    )
                    raise UsageError(
                        f"--assign names {name}, which is not in {assembly.path}.{hint} Choose among "
                        f"{list_names(assembly.names)}."
                    )
                splits[assembly.numbers[name]] = self.names.index(split)
        return splits

    def draw(self, sizes: np.ndarray) -> np.ndarray:
        """The number of each block's split. The blocks are shuffled, and that order is cut at the shares."""
        count = len(self.shares)
        if len(sizes) < count:
            raise DataError(
                f"There are too few windows to divide into {count} splits. Use shorter windows, or fewer splits."
            )
        order = permutation(len(sizes), derive(self.seed, "genome splits"))
        reached = np.cumsum(sizes[order]) / sizes.sum()
        splits = np.empty(len(sizes), np.int64)
        first = 0
        for number, end in enumerate(np.cumsum(list(self.shares.values()))):
            nearest = int(np.abs(reached - end).argmin()) + 1
            splits_to_come = count - 1 - number
            stop = min(max(nearest, first + 1), len(sizes) - splits_to_come)
            splits[order[first:stop]] = number
            first = stop
        return splits
