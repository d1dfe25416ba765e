"""What must hold for windows to join a dataset that `datapipe genome` made, beyond having the same fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from datapipe.errors import UsageError
from datapipe.format.manifest import Manifest
from datapipe.sources.genome.genome_options import GenomeOptions
from datapipe.sources.genome.tracks.track_list import Track

_REMEDY = "Use the dataset's setting, or give these windows a dataset of their own."
_FLAGS_OF_VALUES = {"scaling": "--scaling", "decimals": "--decimals", "unmappable_clip": "--unmappable-clip"}
_COLUMNS_OF_VALUES = ("sum_stat", "scale", "clip_soft", "clip")

StoredOptions = Mapping[str, Any]
"""What `GenomeSource.options` gave for a part of a dataset."""


def earlier_options(dataset: Manifest | None) -> list[StoredOptions]:
    sources = [part.made.get("source", {}) for part in dataset.parts] if dataset else []
    return [source["options"] for source in sources if source.get("kind") == "genome"]


def keep_splits(
    options: GenomeOptions, earlier: Sequence[StoredOptions], say: Callable[[str], None]
) -> GenomeOptions:
    """Takes over the chromosomes that the dataset has assigned, so that no test chromosome leaks into training."""
    schemes = [GenomeOptions.from_json(stored).splits for stored in earlier]
    if any(scheme.by_name or len(scheme.shares) > 1 for scheme in [*schemes, options.splits]) and schemes:
        say(
            "Warning: the new windows are divided without regard to the dataset's, and may overlap those of "
            "another split. datapipe verify --leakage counts this."
        )
    if not schemes or options.splits.by_name or schemes[0].by_name:
        return options
    assigned = {split: set(names) for split, names in schemes[0].assign.items()}
    asked = {split: set(names) for split, names in options.splits.assign.items()}
    flags = " ".join(f"--assign {split}={','.join(names)}" for split, names in schemes[0].assign.items())
    if asked and asked != assigned:
        raise UsageError(
            f"The dataset was made with {flags or 'no --assign'}, and a chromosome must stay in its split. {_REMEDY}"
        )
    if assigned and not asked:
        say(f"As in the dataset: {flags}.")
    return replace(options, splits=replace(options.splits, assign=schemes[0].assign))


def check_same_scaling(
    options: GenomeOptions, tracks: Sequence[Track], earlier: Sequence[StoredOptions]
) -> None:
    """Raises if the new targets would be on another scale than the dataset's."""
    for stored in earlier:
        for key, flag in _FLAGS_OF_VALUES.items():
            _check_same(flag, stored[key], getattr(options, key))
        for stored_track, track in zip(stored["track_settings"], tracks):
            for column in _COLUMNS_OF_VALUES:
                _check_same(
                    f"The {column} of {track.identifier}", stored_track[column], getattr(track, column)
                )


def _check_same(subject: str, stored: object, new: object) -> None:
    if stored != new:
        before, now = ("not set" if value is None else value for value in (stored, new))
        raise UsageError(f"{subject} is {before} in the dataset, and {now} here. {_REMEDY}")
