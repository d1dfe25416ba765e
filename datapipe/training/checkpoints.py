"""Checkpoints: `RUN/checkpoints/step-00000100.npz`, one array for each variable. Nothing is pickled."""

import io
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from datapipe.errors import DataError
from datapipe.storage import join, store_for

FORMAT = 1
KEPT = 3
_NAME = re.compile(r"step-(\d+)\.npz")


def check_format(path: str, version: Any) -> None:
    """Refuses a file that a later release wrote."""
    if version > FORMAT:
        raise DataError(
            f"{path} has run format {version}, and this datapipe reads up to {FORMAT}. Upgrade datapipe."
        )


class Checkpoints:
    """The checkpoints of one run. Each appears whole or not at all, and the newest `KEPT` stay."""

    def __init__(self, run: str) -> None:
        self.folder = join(run, "checkpoints")
        self._store = store_for(run)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, rising."""
        return sorted(
            int(found[1]) for name in self._store.names(self.folder) if (found := _NAME.fullmatch(name))
        )

    def path(self, step: int) -> str:
        return join(self.folder, f"step-{step:08}.npz")

    def write(self, state: Mapping[str, Any]) -> None:
        """Saves variables by name, of which "step" names the file."""
        arrays = {name: variable.numpy() for name, variable in state.items()}
        step = int(arrays["step"])
        with self._store.create(self.path(step)) as file:
            np.savez(file, format=FORMAT, **arrays)
        for old in [other for other in self.steps() if other <= step][:-KEPT]:
            self._store.delete(self.path(old))

    def read(self) -> dict[str, np.ndarray] | None:
        """The arrays of the newest checkpoint that is not damaged, or None if there are no checkpoints."""
        steps = self.steps()
        for step in reversed(steps):
            path = self.path(step)
            content = self._store.read(path)
            try:
                with np.load(io.BytesIO(content), allow_pickle=False) as file:
                    arrays = dict(file)
                version = int(arrays.pop("format"))
            except (zipfile.BadZipFile, ValueError, EOFError, KeyError, TypeError, OSError) as error:
                warnings.warn(f"Passing over {path}, which is damaged ({error}).", stacklevel=2)
                continue
            check_format(path, version)
            return arrays
        if steps:
            raise DataError(f"Every checkpoint in {self.folder} is damaged. Restore a copy, or train afresh.")
        return None

    def assign(self, variables: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        """Sets each variable to the array of its name, or none of them if one does not fit."""
        for name in {**variables, **arrays}:
            saved = list(arrays[name].shape) if name in arrays else "nothing"
            wanted = list(variables[name].shape) if name in variables else "nothing"
            if saved != wanted:
                raise DataError(
                    f"The checkpoint in {self.folder} is of another model: for {name} it holds {saved} where "
                    f"{wanted} is needed. Build the same networks and optimizers, or use another folder."
                )
        for name, variable in variables.items():
            variable.assign(arrays[name])
