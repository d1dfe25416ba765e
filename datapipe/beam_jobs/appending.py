"""What must hold for records to join an existing dataset."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np

from datapipe.dataset.records import open_records
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import MANIFEST, Manifest, read_manifest, read_sources
from datapipe.format.schema import Field, Schema
from datapipe.format.stored_file import checksum_of
from datapipe.sources.source import Source
from datapipe.sources.splits.split_options import SplitOptions
from datapipe.storage import is_remote, join, store_for

_COMPARED_BYTES = 1 << 16


def dataset_in(folder: str) -> Manifest | None:
    """The manifest of the dataset to add to, or None if the folder has none yet."""
    path = join(folder, MANIFEST)
    return read_manifest(folder) if store_for(path).stat(path) else None


def check_addition(folder: str, manifest: Manifest, source: Source, compress: bool) -> None:
    """Raises unless the source's records are new, and have the dataset's fields."""
    _check_fields(folder, manifest.schema, source.schema)
    if compress and not any(field.compressed for field in manifest.schema):
        raise UsageError(
            f"No field of {folder} is compressed, and new records are stored like the old ones. Leave out "
            "--compress, or convert all inputs anew with it."
        )
    if source.options() is not None:  # or else its records come from no file
        known = [entry.path for entry in read_sources(folder, manifest) if entry.path]
        _refuse_known_files(folder, known, [file.path for file in source.inputs])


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
        if other != field:
            raise DataError(f"{_first_difference(folder, field, other)}. {remedy}")


def _first_difference(folder: str, stored: Field, new: Field) -> str:
    if stored.describe() != new.describe():
        return f"{stored.name} is {stored.describe()} in {folder}, but {new.describe()} in the new records"
    name = next(item.name for item in fields(Field) if getattr(stored, item.name) != getattr(new, item.name))
    return f"{stored.name} has the {name} {getattr(stored, name)} in {folder}, but {getattr(new, name)} in the new records"


def _refuse_known_files(folder: str, known: list[str], new: list[str]) -> None:
    """A file is known by its path, or by its bytes if the one that was converted is still there."""

    def real(path: str) -> str:
        return path if is_remote(path) else os.path.realpath(path)

    remedy = "Adding it would repeat its records. Leave it out, or convert all inputs anew with --overwrite."
    known_paths = set(map(real, known))
    for path in new:
        if real(path) in known_paths:
            raise UsageError(f"{path} is already in {folder}. {remedy}")
    known_by_ends = defaultdict(list)
    for path, ends in zip(known, _size_and_ends(known)):
        known_by_ends[ends].append(path)
    for path, ends in zip(new, _size_and_ends(new)):
        for original in known_by_ends[ends]:
            if ends and checksum_of(path, ends[0]) == checksum_of(original, ends[0]):
                raise UsageError(f"{path} is a copy of {original}, which is already in {folder}. {remedy}")


def _size_and_ends(paths: list[str]) -> list[tuple[int, int] | None]:
    """Each file's size and a hash of its first and last bytes, or None if it cannot be read."""

    def look_at(path: str) -> tuple[int, int] | None:
        store = store_for(path)
        try:
            stat = store.stat(path)
            if stat is None:
                return None
            starts = {0, max(stat.size - _COMPARED_BYTES, 0)}
            return stat.size, hash(
                tuple(store.read(path, start, _COMPARED_BYTES) for start in sorted(starts))
            )
        except OSError:
            return None

    return store_for(paths[0]).map(look_at, paths) if paths else []


def keep_division(manifest: Manifest, asked: SplitOptions, say: Callable[[str], None]) -> SplitOptions:
    """Takes over the field by which the dataset was divided, so that no group leaks into another split."""
    for part in reversed(manifest.parts):
        group_by, split_by = part.made.get("group_by"), part.made.get("split_by")
        if group_by and not asked.group_by:
            say(f"As in the dataset, records with equal values of {group_by} stay in one split.")
            asked = replace(asked, group_by=group_by)
        if split_by and not asked.split_by:
            say(f"As in the dataset, the value of {split_by} names each record's split.")
            asked = replace(asked, split_by=split_by)
    return asked


def split_of_groups(folder: str, manifest: Manifest, field: str) -> dict[bytes, str]:
    """The split of each value that a field has in the dataset, by the value's stored bytes."""
    split_of: dict[bytes, str] = {}
    for split in manifest.splits:
        for value in open_records(folder, split).column(field):
            split_of.setdefault(
                bytes(value) if isinstance(value, bytes) else np.asarray(value).tobytes(), split
            )
    return split_of
