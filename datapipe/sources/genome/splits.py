"""How a genome is divided into splits. The result is stretches of chromosomes, and knows nothing of windows.

A long chromosome gives each split its share as one stretch, in a seeded order. So there are few borders, at which
windows are lost, and the shares hold for any choice of chromosomes. The short ones are shuffled, laid end to end and
divided like one long one, so that most of them stay whole.

Datasets of one genome agree only as long as these results stay the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from datapipe._core.checks import check_int, did_you_mean
from datapipe._core.hashing import derive
from datapipe._core.notices import some
from datapipe.errors import UsageError
from datapipe.format.assembly import Assembly
from datapipe.format.genomes import bare_name
from datapipe.format.series import STRETCH
from datapipe.sources.splits.options import check_made_once, holdout_flags

TRAIN = "train"
MAX_SPLITS = 100

# A chromosome is long if it has this share of the genome, and gives every split this many bases.
_LONG_SHARE = 0.01
_LEAST_STRETCH = 1 << 14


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
        check_made_once(self.assign, self.shares.keys() - {TRAIN})
        if len(self.names) > MAX_SPLITS:
            raise UsageError(f"These are {len(self.names):,} splits, and the limit is {MAX_SPLITS}.")

    @property
    def shares(self) -> dict[str, float]:
        """The splits that the unassigned chromosomes are divided among."""
        if self.folds:
            return {f"fold{number}": 1 / self.folds for number in range(self.folds)}
        return {TRAIN: 1 - sum(sorted(self.holdout.values())), **dict(sorted(self.holdout.items()))}

    @property
    def is_drawn(self) -> bool:
        return len(self.shares) > 1

    @property
    def names(self) -> list[str]:
        """All splits. A split's number is its place here."""
        return list(dict.fromkeys([*self.shares, *self.assign]))

    @property
    def flags(self) -> str:
        """The options that give this division."""
        flags = [f"--assign {split}={','.join(names)}" for split, names in self.assign.items()]
        flags += holdout_flags(self.holdout)
        flags += [f"--folds {self.folds}"] if self.folds else []
        flags += [f"--seed {self.seed}"] if self.is_drawn else []
        return "--split-by name" if self.by_name else " ".join(flags)

    def divide(self, assembly: Assembly) -> np.ndarray:
        """The `STRETCH`es, in the genome's order.

        A contig that belongs to a chromosome, as an alternative haplotype does, goes where that goes. If that is
        divided, the contig may repeat any split's part of it, and so is in no stretch.
        """
        assigned = self._assigned(assembly)
        lengths, parents = assembly.lengths, assembly.parents
        own = [number for number, length in enumerate(lengths) if length and number not in parents]
        least = max(
            _LONG_SHARE * sum(lengths[number] for number in own), _LEAST_STRETCH / min(self.shares.values())
        )
        drawn = [number for number in own if number not in assigned]
        stretches = [(number, 0, lengths[number], split) for number, split in assigned.items()]
        for number in drawn:
            if lengths[number] >= least:
                stretches += self._cut([number], bare_name(assembly.names[number]), assembly)
        short = [number for number in drawn if lengths[number] < least]
        short.sort(key=lambda number: derive(self.seed, "order", bare_name(assembly.names[number])))
        stretches += self._cut(short, "short chromosomes", assembly)

        whole = {number: split for number, start, end, split in stretches if end - start == lengths[number]}
        for contig, parent in parents.items():
            if parent in whole and contig not in assigned:
                stretches.append((contig, 0, lengths[contig], whole[parent]))
            elif contig in assigned and whole.get(parent) != assigned[contig]:
                raise UsageError(
                    f"{assembly.names[contig]} belongs to {assembly.names[parent]}, and goes to its split. Name "
                    f"{assembly.names[parent]} in --assign in its place."
                )
        return np.array(sorted(stretches), STRETCH)

    def _assigned(self, assembly: Assembly) -> dict[int, int]:
        """The split of each chromosome that `assign` names."""
        assigned = {}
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
                        f"{some(assembly.names)}."
                    )
                assigned[assembly.numbers[name]] = self.names.index(split)
        return assigned

    def _cut(
        self, chromosomes: list[int], key: str, assembly: Assembly
    ) -> Iterator[tuple[int, int, int, int]]:
        """Lays the chromosomes end to end, and cuts them at the shares. `key` tells the draws apart."""
        total = sum(assembly.lengths[number] for number in chromosomes)
        borders = self._borders(total, key)
        offset = 0
        for number in chromosomes:
            start, length = 0, assembly.lengths[number]
            for border, split in borders:
                end = min(border - offset, length)
                if start < end:
                    yield number, start, end, split
                    start = end
            offset += length

    def _borders(self, total: int, key: str) -> list[tuple[int, int]]:
        """Where each split's part of `total` bases ends, and that split.

        The largest split has both ends, and the others lie side by side at a random place within it.
        """
        if not self.is_drawn:
            return [(total, 0)]
        shares = list(self.shares.values())
        order = sorted(range(len(shares)), key=lambda split: derive(self.seed, "splits", key, split))
        largest = max(order, key=lambda split: shares[split])
        order.remove(largest)
        first = derive(self.seed, "place", key) % (int(total * shares[largest]) + 1)
        ends = accumulate((round(total * shares[split]) for split in order), initial=first)
        return [*zip(ends, [largest, *order]), (total, largest)]
