"""Comparing a dataset with its sources: each row is converted again, and must have its record's checksum."""

import json
from collections import Counter
from collections.abc import Iterator

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import Framing
from datapipe.format.index import Index
from datapipe.format.manifest import Manifest
from datapipe.sources import paths
from datapipe.sources.catalog import catalog_of
from datapipe.sources.holdout import origins
from datapipe.sources.reading import read_slabs

_LISTED = 10


def find_differences(folder: str, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """A source's path and a difference from it. The dataset's own files must be sound."""
    if "inputs" not in manifest.made:
        raise UsageError(
            f"{folder} was written by a pipeline of your own, whose steps cannot be repeated here."
        )
    inputs = [(paths.expand([path])[0], split) for path, split in manifest.made["inputs"]]
    catalog = catalog_of(inputs, manifest.made["fields"], lambda _: None, manifest.schema.length_field)
    if catalog.schema != manifest.schema:
        raise DataError(
            f"The fields of {inputs[0][0]} no longer have the types that {folder} stores. Convert it anew."
        )
    framing = Framing(manifest.schema)
    stored = np.concatenate([Index(folder, split, framing).rows for split in manifest.splits.values()])
    places = stored["file"].astype(np.uint64) << np.uint64(32) | stored["row"]
    order = np.argsort(places)
    stored, places = stored[order], places[order]
    listed = map(json.loads, manifest.skipped.read(folder).splitlines()) if manifest.skipped else ()
    skipped = {(entry["file"], entry["split"], entry["row"]) for entry in listed}
    seen = np.zeros(len(stored), bool)
    found: Counter[str] = Counter()

    def report(path: str, rows: np.ndarray, what: str) -> Iterator[tuple[str, str]]:
        for row in rows[: max(_LISTED - found[path], 0)].tolist():
            yield path, f"{path} row {row} {what}"
        found[path] += len(rows)

    for span in (span for task in catalog.tasks for span in task):
        for slab in read_slabs(catalog, span, skip_bad_records=True):
            newly_bad = [e.row for e in slab.notes.skipped if (e.file, e.split, e.row) not in skipped]
            yield from report(slab.file, np.array(newly_bad, np.int64), "is a bad record now")
            wanted = origins(span[0], slab.rows)
            at = np.minimum(places.searchsorted(wanted), len(places) - 1)
            present = places[at] == wanted
            yield from report(slab.file, slab.rows[~present], "is not in the dataset")
            slab, at = slab.select(present), at[present]
            if len(slab):
                seen[at] = True
                offsets = offsets_of(framing.sizes(framing.lengths(slab.columns)))
                frames = np.empty(offsets[-1], np.uint8)
                framing.write(slab.columns, frames, offsets[:-1])
                differs = framing.seal(frames, offsets, stored["id"][at]) != stored["checksum"][at]
                yield from report(slab.file, slab.rows[differs], "differs from its stored record")
    for number, file in enumerate(catalog.files):
        gone = stored["row"][~seen & (stored["file"] == number)]
        yield from report(file.path, gone, "is in the dataset, and no longer a good record of the source")
    for path, count in found.items():
        if count > _LISTED:
            yield path, f"{path} has {count - _LISTED:,} more such differences"
