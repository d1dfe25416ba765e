"""What must hold for windows to join a dataset that `datapipe genome` made, beyond having the same fields."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from datapipe.dataset.overlaps import Places, count_overlaps, has_coordinates
from datapipe.dataset.stored_split import StoredSplit
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import Manifest
from datapipe.format.places import are_divided_alike, genome_settings, is_same_genome
from datapipe.sources.genome.genome_options import GenomeOptions
from datapipe.sources.genome.genome_plan import GenomePlan
from datapipe.sources.genome.tracks.track_list import Track
from datapipe.sources.genome.windows.split_scheme import SplitScheme
from datapipe.sources.wording import counted

_REMEDY = "Use the dataset's setting, or give these windows a dataset of their own."
_FLAGS_OF_VALUES = {"decimals": "--decimals", "unmappable_clip": "--unmappable-clip"}
_COLUMNS_OF_VALUES = ("sum_stat", "scale", "clip_soft", "clip")


def as_in_dataset(options: GenomeOptions, dataset: Manifest, say: Callable[[str], None]) -> GenomeOptions:
    """Takes over the dataset's splits, scaling and handling of strands. Raises if others were asked for."""
    stranded = "strand" in dataset.schema
    if options.stranded and not stranded:
        say("As in the dataset, all windows are stored on the forward strand.")
    if stranded and options.intervals and not options.stranded:
        raise UsageError(f"The dataset was made without --ignore-strand. {_REMEDY}")
    has_pairs = "targets" in dataset.schema and dataset.schema["targets"].strand_pairs is not None
    options = replace(options, stranded=stranded, pairs_are_settled=has_pairs)
    if not genome_settings(dataset):
        return options
    first = GenomeOptions.from_json(genome_settings(dataset)[0])
    _check_same("--scaling", first.scaling_name, options.scaling or first.scaling_name)
    _check_same("--dtype", first.dtype_name, options.dtype or first.dtype_name)
    for key, flag in _FLAGS_OF_VALUES.items():
        _check_same(flag, getattr(first, key), getattr(options, key))
    splits = _same_splits(options.splits, first.splits, say)
    return replace(options, splits=splits, scaling=first.scaling, dtype=first.dtype)


def _same_splits(asked: SplitScheme, stored: SplitScheme, say: Callable[[str], None]) -> SplitScheme:
    """The seed is not compared, since it is also that of the shuffle."""
    if asked.by_name or stored.by_name:
        return asked
    assigned = [{split: set(names) for split, names in s.assign.items()} for s in (asked, stored)]
    other_shares = asked.is_drawn and asked.shares != stored.shares
    if other_shares or (asked.assign and assigned[0] != assigned[1]):
        raise UsageError(
            f"The dataset was made with {stored.flags or 'no splits'}, and each part of the genome must stay in "
            f"its split. {_REMEDY}"
        )
    if asked.flags != stored.flags:
        say(f"As in the dataset: {stored.flags}.")
    return stored


def check_same_scaling(tracks: Sequence[Track], dataset: Manifest) -> None:
    """Raises if the new targets would be on another scale than the dataset's."""
    for stored in genome_settings(dataset):
        for stored_track, track in zip(stored["track_settings"], tracks):
            for column in _COLUMNS_OF_VALUES:
                _check_same(
                    f"The {column} of {track.identifier}", stored_track[column], getattr(track, column)
                )


def _check_same(subject: str, stored: object, new: object) -> None:
    if stored != new:
        before, now = ("not set" if value is None else value for value in (stored, new))
        raise UsageError(f"{subject} is {before} in the dataset, and {now} here. {_REMEDY}")


def check_no_leak(
    plan: GenomePlan, options: GenomeOptions, folder: str, dataset: Manifest, say: Callable[[str], None]
) -> None:
    """Raises if a new window overlaps a stored one of another split, unless a file names the new ones' splits."""
    stored = genome_settings(dataset)
    new = options.to_json() | plan.facts
    is_divided_alike = len(stored) == len(dataset.parts) and all(
        is_same_genome(new, old) and are_divided_alike(new, old) for old in stored
    )
    if is_divided_alike or not has_coordinates(dataset.schema):
        return
    places = Places()
    windows = plan.windows.windows.copy()
    windows["chromosome"] = places.numbers_of(plan.assembly.names)[windows["chromosome"]]
    spans = replace(plan.windows, windows=windows).spans(options.shape)
    names = np.array(plan.windows.splits)
    for split in dataset.splits:
        others = spans[(names != split)[windows["split"]]]
        if not len(others):
            continue
        count = count_overlaps(
            others, places.of_split(StoredSplit(folder, split, dataset))
        ).overlapping_inputs
        leak = f"{counted(count, 'new window')} of other splits would overlap the dataset's split {split}"
        if count and options.splits.by_name:
            say(f"Warning: in the splits that the file names, {leak}.")
        elif count:
            raise DataError(
                f"{leak}, since the dataset's splits were not divided as these are. Name each new window's split "
                "with --split-by name, or convert all windows anew with --overwrite."
            )
