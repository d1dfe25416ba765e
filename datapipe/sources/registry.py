"""The kinds of source, by the names under which jobs and manifests store them."""

import importlib
from collections.abc import Mapping
from typing import Any

from datapipe.errors import DataError, UsageError
from datapipe.sources.source import Source

# Each is imported only when it is needed. A manifest can name no class but these.
_CLASSES = {
    "files": ("datapipe.sources.files.file_source", "FileSource"),
    "genome": ("datapipe.sources.genome.source", "GenomeSource"),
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
    return {"kind": source.kind, "state": source.to_json()}


def decode_source(data: Mapping[str, Any]) -> Source:
    return _class_of(data["kind"]).from_json(data["state"])


def made_by(source: Source) -> dict[str, Any]:
    """The entries of a manifest's `made` that tell of the source."""
    options = source.options()
    if options is None:
        return {}
    if source.kind == "files":
        return options  # format 1 has them directly in `made`
    return {"source": {"kind": source.kind, "options": options}}


def reopen_source(made: Mapping[str, Any]) -> Source:
    """The source that `made_by` told of, with its files as they are now."""
    if "source" in made:
        return _class_of(made["source"]["kind"]).reopen(made["source"]["options"])
    if "inputs" in made:
        return _class_of("files").reopen(made)
    raise UsageError(
        "This dataset was written by a program or pipeline of your own, whose steps cannot be repeated here. "
        "Leave out --source."
    )
