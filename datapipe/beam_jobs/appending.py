"""What must hold for records to join an existing dataset."""

from dataclasses import fields
from itertools import zip_longest

from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import MANIFEST, Manifest, read_manifest
from datapipe.format.parts import as_stored
from datapipe.format.schema import Field, Schema
from datapipe.sources.source import Source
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
    """Raises unless the source's records can be stored like the dataset's."""
    _check_fields(folder, manifest.schema, source.schema)
    if compress and not any(field.compressed for field in manifest.schema):
        raise UsageError(
            f"No field of {folder} is compressed, and new records are stored like the old ones. Leave out "
            "--compress, or convert all inputs anew with it."
        )


def _check_fields(folder: str, stored: Schema, new: Schema) -> None:
    remedy = "Convert them with the dataset's fields, or into a dataset of their own."
    if set(stored.names) != set(new.names):
        raise DataError(
            f"{folder} has the fields {', '.join(stored.names)}, but the new records have "
            f"{', '.join(new.names)}. {remedy}"
        )
    for field in stored:
        other = as_stored(new[field.name], field)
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
