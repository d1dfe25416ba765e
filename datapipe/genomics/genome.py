"""Opening a whole genome, whatever its splits."""

import functools
import os
from collections.abc import Sequence

import numpy as np

from datapipe.dataset.part import Part
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.records import Records, open_records, record_set_of
from datapipe.dataset.steps import Steps
from datapipe.errors import UsageError
from datapipe.format.manifest import read_manifest
from datapipe.storage import locate

Path = str | os.PathLike[str]


def open_genome(folders: Sequence[Path], keeps: bool = True) -> Steps:
    """All bases of a genome, with the tracks of these datasets joined. `keeps` is as for `Steps`."""
    for folder in folders:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(
                f"folder takes the path of a genome's dataset, and not a {type(folder).__name__}. All its splits are "
                "read."
            )
        manifest = read_manifest(locate(folder))
        if not manifest.source_options("genome series"):
            raise UsageError(
                f"{folder} does not hold a whole genome. Make one with datapipe genome, and leave out --length."
            )
    parts: list[Part] = []
    for split in manifest.splits:
        records = functools.reduce(Records.join, [open_records(folder, split) for folder in folders])
        parts += record_set_of(records).parts
    layout = parts[0].series
    assert layout is not None
    pieces = np.concatenate([layout.pieces(part.name) for part in parts])
    return Steps(RecordSet(tuple(parts)), layout, pieces, keeps)
