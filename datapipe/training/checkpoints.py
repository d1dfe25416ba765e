"""Checkpoints: `RUN/checkpoints/step-00000100.npz`, one array for each variable. Nothing is pickled.

A checkpoint keys its arrays by position, such as `generator/7`. It stores each weight's path in its network beside
them, so that two weights of one shape cannot swap unnoticed when a new Keras lists them in another order. The paths
hold the names of the layers' classes, so renaming one of those makes stored runs fall back on the order.
"""

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from datapipe._core.notices import warn
from datapipe.errors import DataError
from datapipe.planning.plan import PLAN_VERSION
from datapipe.storage import join, store_for

RUN_FORMAT = 3
_FILE_NAME = re.compile(r"step-(\d+)\.npz")
_DAMAGE = (zipfile.BadZipFile, ValueError, EOFError, KeyError, TypeError, OSError)
_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")


def check_format(path: str, version: int) -> None:
    """Refuses a file that a later release wrote."""
    if version > RUN_FORMAT:
        raise DataError(
            f"{path} has run format {version}, and this datapipe reads up to {RUN_FORMAT}. Upgrade datapipe."
        )


@dataclass(frozen=True)
class Checkpoint:
    """The content of one checkpoint file.

    Attributes:
        file: Where it was read from.
        arrays: The value of each variable, by the names of `Trainer.state()`.
        paths: The path of each weight, average and optimizer slot, by the same names. Format 1 has none.
        validation_loss: Of these weights, if this is a run's best checkpoint.
        plan_version: Of the order in which its batches came. Formats 1 and 2 have none.
    """

    file: str
    arrays: dict[str, np.ndarray]
    paths: dict[str, str]
    validation_loss: float | None = None
    plan_version: int | None = None

    @property
    def step(self) -> int:
        return int(self.arrays["step"])

    def weights_only(self, averaged: bool) -> "Checkpoint":
        """The networks' weights. If `averaged`, the generator's are replaced by their averages."""
        names = [name for name in self.arrays if name.startswith(("generator/", "discriminator/"))]
        arrays = {name: self.arrays[name] for name in names}
        if averaged:
            for name in names:
                arrays[name] = self.arrays.get(name.replace("generator/", "average/"), arrays[name])
        return Checkpoint(self.file, arrays, {name: self.paths[name] for name in names if name in self.paths})

    def restore(self, variables: Mapping[str, Any], paths: Mapping[str, str]) -> None:
        """Sets each variable to its array, or none of them if one does not fit."""
        arrays = self._in_order_of(paths)
        for name in {**variables, **arrays}:
            saved = list(arrays[name].shape) if name in arrays else "nothing"
            wanted = list(variables[name].shape) if name in variables else "nothing"
            if saved != wanted:
                raise DataError(
                    f"The checkpoint {self.file} is of another model: for {name} it holds {saved} where "
                    f"{wanted} is needed. Build the same networks and optimizers, or use another folder."
                )
        if self.paths and sorted(self.paths.values()) != sorted(paths.values()):
            warn(f"The layers in {self.file} had other names, so its weights are matched by their order.")
        for name, variable in variables.items():
            variable.assign(arrays[name])

    def _in_order_of(self, paths: Mapping[str, str]) -> dict[str, np.ndarray]:
        """The arrays under the names that their paths have now, if the paths tell them apart."""
        saved_names = {path: name for name, path in self.paths.items()}
        if sorted(saved_names) != sorted(paths.values()):
            return self.arrays
        by_order = {name: array for name, array in self.arrays.items() if name not in self.paths}
        return by_order | {name: self.arrays[saved_names[path]] for name, path in paths.items()}


class Checkpoints:
    """A folder of checkpoints. Each appears whole or not at all, and the newest `kept` stay."""

    def __init__(self, run: str, folder: str = "checkpoints", kept: int = 3) -> None:
        self.folder = join(run, folder)
        self._kept = kept
        self._store = store_for(run)

    @classmethod
    def best(cls, run: str) -> "Checkpoints":
        """The folder that holds the checkpoint with the lowest validation loss."""
        return cls(run, "best", kept=1)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, rising."""
        matches = map(_FILE_NAME.fullmatch, self._store.names(self.folder))
        return sorted(int(match[1]) for match in matches if match)

    def path(self, step: int) -> str:
        return join(self.folder, f"step-{step:08}.npz")

    def write(
        self, state: Mapping[str, Any], paths: Mapping[str, str], validation_loss: float | None = None
    ) -> None:
        """Saves variables by name, of which "step" names the file."""
        arrays = {name: variable.numpy() for name, variable in state.items()}
        arrays["paths"] = np.frombuffer(json.dumps(dict(paths)).encode(), np.uint8)
        if validation_loss is not None:
            arrays["validation_loss"] = np.float64(validation_loss)
        step = int(arrays["step"])
        with self._store.create(self.path(step)) as file:
            np.savez(file, format=RUN_FORMAT, plan=PLAN_VERSION, **arrays)
        up_to_now = [other for other in self.steps() if other <= step]
        for old in up_to_now[: -self._kept]:
            self._store.delete(self.path(old))

    def read(self) -> Checkpoint | None:
        """The newest checkpoint that is not damaged, or None if there are no checkpoints."""
        steps = self.steps()
        for step in reversed(steps):
            path = self.path(step)
            content = self._store.read(path)
            try:
                with np.load(io.BytesIO(content), allow_pickle=False) as file:
                    arrays = dict(file)
                version = int(arrays.pop("format"))
            except _DAMAGE as error:
                warn(f"Passing over {path}, which is damaged ({error}).")
                continue
            check_format(path, version)
            paths = json.loads(arrays.pop("paths").tobytes()) if "paths" in arrays else {}
            loss = float(arrays.pop("validation_loss")) if "validation_loss" in arrays else None
            plan_version = int(arrays.pop("plan")) if "plan" in arrays else None
            return Checkpoint(path, arrays, paths, loss, plan_version)
        if steps:
            raise DataError(f"Every checkpoint in {self.folder} is damaged. Restore a copy, or train afresh.")
        return None

    def delete_all(self) -> None:
        self._store.delete_tree(self.folder)


def weights_by_name(networks: Mapping[str, keras.Layer]) -> dict[str, keras.Variable]:
    """Each weight by its name in a checkpoint."""
    weights = {}
    for role, network in networks.items():
        for index, weight in enumerate(network.weights):
            weights[f"{role}/{index}"] = weight
    return weights


def weight_paths(networks: Mapping[str, keras.Layer]) -> dict[str, str]:
    """The path of each weight by its name in a checkpoint, as in `{"generator/0": "generator/dense#0/kernel#0"}`."""
    paths = {}
    for role, network in networks.items():
        renumbered = _renumber([weight.path for weight in network.weights])
        for index, path in enumerate(renumbered):
            paths[f"{role}/{index}"] = f"{role}/{path}"
    return paths


def state_paths(networks: Mapping[str, keras.Layer], state: Mapping[str, Any]) -> dict[str, str]:
    """The paths of the weights in `Trainer.state()`, and of their averages and optimizer slots."""
    paths = weight_paths(networks)
    # Keras names a slot after its weight: "dense_3_kernel_momentum" belongs to "dense_3/kernel".
    by_slot_prefix = {state[name].path.replace("/", "_") + "_": path for name, path in paths.items()}
    for name, variable in state.items():
        group, _, index = name.rpartition("/")
        if group == "average":
            paths[name] = f"average/{paths[f'generator/{index}']}"
        elif group.endswith("/optimizer"):
            prefixes = [prefix for prefix in by_slot_prefix if variable.name.startswith(prefix)]
            if prefixes:
                prefix = max(prefixes, key=len)
                paths[name] = f"{group}/{by_slot_prefix[prefix]}/{variable.name.removeprefix(prefix)}"
    return paths


def _renumber(paths: Sequence[str]) -> list[str]:
    """Counts layers within one network. Keras counts them over the whole process: dense_7, dense_8."""
    parsed = [[_split_number(part) for part in path.split("/")] for path in paths]
    numbers = defaultdict(set)
    for parts in parsed:
        for name, number in parts:
            numbers[name].add(number)
    return [
        "/".join(f"{name}#{sorted(numbers[name]).index(number)}" for name, number in parts)
        for parts in parsed
    ]


def _split_number(layer_name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(layer_name)
    assert match is not None
    return match[1], int(match[2] or 0)
