"""Whether the parts of a mixture agree on which stretches of their genome are held out."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np

from datapipe.dataset.overlaps import Places, count_touching, has_coordinates
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.stored_split import StoredSplit
from datapipe.errors import UsageError
from datapipe.format.genomes import are_divided_alike, genome_settings, held_out_stretches, is_same_genome
from datapipe.format.manifest import Manifest


def check_held_out(members: Sequence[RecordSet]) -> None:
    """Raises if a window of one dataset lies where another dataset of its genome holds out a split.

    A split is held out if it is not train, and the mixture does not read it. Windows may lie in a split of their
    own name. Records are read only where the manifests do not show that the datasets agree.
    """
    parts = [part for member in members for part in member.used_parts]
    datasets = {part.folder: part.manifest for part in parts if genome_settings(part.manifest)}
    for folder, other in permutations(datasets, 2):
        if not _may_disagree(datasets[folder], datasets[other]):
            continue
        read = {part.name for part in parts if part.folder == other}
        for member in members:
            for part, _, ids in member.by_part():
                if part.folder == folder:
                    _check_part(part, ids, other, datasets[other], {"train", part.name, *read})


def _may_disagree(first: Manifest, second: Manifest) -> bool:
    ours, theirs = genome_settings(first), genome_settings(second)
    pairs = [(one, other) for one in ours for other in theirs if is_same_genome(one, other)]
    return has_coordinates(first.schema) and not all(are_divided_alike(*pair) for pair in pairs)


def _check_part(part: StoredSplit, ids: np.ndarray, folder: str, other: Manifest, allowed: set[str]) -> None:
    stretches = [held_out_stretches(settings) for settings in genome_settings(other)]
    splits = dict.fromkeys([*other.splits, *(split for known in stretches for split in known or ())])
    held_out = [split for split in splits if split not in allowed]
    if not held_out:
        return
    places = Places()
    windows = places.of_split(part, ids)
    for split in held_out:
        listed = [stretch for known in stretches if known for stretch in known.get(split, ())]
        count = count_touching(windows.inputs, places.of_stretches(listed))
        if not count and None in stretches and split in other.splits:
            # Splits that a file names may meet with their flanks, so there only the targets count.
            count = count_touching(
                windows.targets, places.of_split(StoredSplit(folder, split, other)).targets
            )
        if count:
            raise UsageError(
                f"{count:,} of the {len(ids):,} windows of {part} lie in the part of the genome that {folder} holds "
                f"out as {split}, so reading them together would leak that split. Make both datasets with the same "
                "--assign, --holdout or --folds, and --seed; or leave these windows out with select."
            )
