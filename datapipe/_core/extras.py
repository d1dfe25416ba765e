"""Imports of optional dependencies, with the command that installs a missing one."""

import importlib
from types import ModuleType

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
