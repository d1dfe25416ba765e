"""Imports on first use: of public names, since Beam and the frameworks take seconds, and of optional dependencies."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from datapipe.errors import UsageError


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, which the extra named `extra` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). In a checkout of datapipe, run: "
            f"pip install '.[{extra}]' (from a wheel or a git URL: "
            f"pip install 'datapipe-tfrecord[{extra}] @ URL')."
        ) from error


def load_name(package: str, homes: Mapping[str, str | None], name: str) -> Any:
    """For a package's `__getattr__`. `homes` has each name's module within it, or None if it is a module."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    if homes[name] is None:
        return importlib.import_module(f"{package}.{name}")
    return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
