"""Public names that are imported on first use, because Beam and the frameworks take seconds to import."""

import importlib
from collections.abc import Mapping
from typing import Any


def load_name(package: str, homes: Mapping[str, str | None], name: str) -> Any:
    """For a package's `__getattr__`. `homes` has each name's module within it, or None if it is a module."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    if homes[name] is None:
        return importlib.import_module(f"{package}.{name}")
    return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
