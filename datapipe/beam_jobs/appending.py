"""What must hold for records to join an existing dataset."""

from collections.abc import Callable
from dataclasses import fields, replace
from itertools import zip_longest

from datapipe.beam_jobs.known_inputs import refuse_known_inputs
from datapipe.dataset.records import open_records, record_set_of
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import MANIFEST, Manifest, read_manifest
from datapipe.format.schema import Field, Schema
from datapipe.sources.source import Source
from datapipe.sources.splits.group_keys import group_keys
from datapipe.sources.splits.split_options import SplitOptions
from datapipe.storage import join, store_for


def dataset_in(folder: str) -> Manifest | None:
    """The manifest of the dataset to add to, or None if the folder has none yet."""
    path = join(folder, MANIFEST)
    return read_manifest(folder) if store_for(path).stat(path) else None


def splits_to_repeat(manifest: Manifest, inputs_and_fields: list[str]) -> list[str]:
    """The splits that the dataset was first converted with, if the new files are read by split too."""
    if manifest.made.get("marked_splits") or any("{split}" in text for text in inputs_and_fields):
        return list(dict.fromkeys(split for _path, split in manifest.made.get("inputs", [])))
    return []


def check_addition(folder: str, manifest: Manifest, source: Source, compress: bool) -> None:
    """Raises unless the source's records are new, and have the dataset's fields."""
    _check_fields(folder, manifest.schema, source.schema)
    if compress and not any(field.compressed for field in manifest.schema):
        raise UsageError(
            f"No field of {folder} is compressed, and new records are stored like the old ones. Leave out "
            "--compress, or convert all inputs anew with it."
        )
    refuse_known_inputs(folder, manifest, source)


def _check_fields(folder: str, stored: Schema, new: Schema) -> None:
    remedy = "Convert them with the dataset's fields, or into a dataset of their own."
    if set(stored.names) != set(new.names):
        raise DataError(
            f"{folder} has the fields {', '.join(stored.names)}, but the new records have "
            f"{', '.join(new.names)}. {remedy}"
        )
    for field in stored:
        # How a value was stored in its source, or is stored here, does not change what it means.
        other = replace(new[field.name], compressed=field.compressed, base_order=field.base_order)
        if field.scaling is None:  # as in format 2
            other = replace(other, scaling=None)
        if field.variable and other.shape:  # the new values may happen to have one length
            other = replace(other, shape=(None, *other.shape[1:]))
        if other != field:
            raise DataError(f"{_first_difference(folder, field, other)}. {remedy}")


def _first_difference(folder: str, stored: Field, new: Field) -> str:
    if stored.describe() != new.describe():
        return f"{stored.name} is {stored.describe()} in {folder}, but {new.describe()} in the new records"
    key = next(item.name for item in fields(Field) if getattr(stored, item.name) != getattr(new, item.name))
    old_value, new_value = getattr(stored, key), getattr(new, key)
    if isinstance(old_value, tuple) and isinstance(new_value, tuple):  # such as thousands of tracks
        old_value, new_value = next(pair for pair in zip_longest(old_value, new_value) if pair[0] != pair[1])
    return f"The {key} of {stored.name}: {folder} has {old_value} where the new records have {new_value}"


def keep_division(
    manifest: Manifest, source: Source, asked: SplitOptions, say: Callable[[str], None]
) -> SplitOptions:
    """Takes over the field by which the dataset was divided, so that no group leaks into another split."""
    for part in reversed(manifest.parts):
        group_by, split_by = part.made.get("group_by"), part.made.get("split_by")
        if group_by and not asked.group_by:
            say(f"As in the dataset, records with equal values of {group_by} stay in one split.")
            asked = replace(asked, group_by=group_by)
        if split_by and not asked.split_by and source.splits == ["train"]:  # or else the user named a split
            say(f"As in the dataset, the value of {split_by} names each record's split.")
            asked = replace(asked, split_by=split_by)
    shares = manifest.made.get("holdout")
    if shares and not asked.holdout:
        flags = " ".join(f"--holdout {split}={share}" for split, share in shares.items())
        say(f"No share of the new records is held out. The dataset was made with {flags}.")
    return asked


def split_of_groups(folder: str, manifest: Manifest, field: str) -> dict[bytes, str]:
    """The split of each value that a field has in the dataset, by the value's stored bytes."""
    split_of: dict[bytes, str] = {}
    for split in manifest.splits:
        for key in group_keys(record_set_of(open_records(folder, split)).column(field)):
            split_of.setdefault(key, split)
    return split_of
