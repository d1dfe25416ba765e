"""The kinds of source, by the names under which jobs and manifests store them."""

import importlib
from collections.abc import Mapping
from typing import Any

from datapipe._core import typed_json
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import SourceOptions
from datapipe.sources.source import Source

# Each is imported only when it is needed. A manifest can name no class but these.
_CLASSES = {
    "files": ("datapipe.sources.files.source", "FileSource"),
    "genome": ("datapipe.sources.genome.source", "GenomeSource"),
    "series": ("datapipe.sources.files.series", "FileSeries"),
    "python series": ("datapipe.sources.python.series", "SpooledSeries"),
    "genome series": ("datapipe.sources.genome.series", "GenomeSeries"),
    "basenji": ("datapipe.sources.basenji", "BasenjiSource"),
    "python": ("datapipe.sources.python.spool", "SpooledSource"),
}


def _class_of(kind: str) -> type[Source]:
    if kind not in _CLASSES:
        raise DataError(f"This version of datapipe has no source of the kind {kind!r}. Upgrade datapipe.")
    module, name = _CLASSES[kind]
    return getattr(importlib.import_module(module), name)


def encode_source(source: Source) -> dict[str, Any]:
    """JSON from which any process can rebuild the source."""
    return {"kind": source.kind, "state": typed_json.to_plain(source)}


def decode_source(data: Mapping[str, Any]) -> Source:
    return typed_json.from_plain(_class_of(data["kind"]), data["state"])


def options_of(source: Source) -> SourceOptions | None:
    """What a manifest keeps of the source, if it can be opened again."""
    options = source.options()
    return None if options is None else SourceOptions(source.kind, options)


def reopen_source(stored: SourceOptions | None) -> Source:
    """The source that `options_of` told of, with its files as they are now."""
    if stored is None:
        raise UsageError(
            "This dataset was written by a program or pipeline of your own, whose steps cannot be repeated here. "
            "Leave out --source."
        )
    return _class_of(stored.kind).reopen(stored.options)
