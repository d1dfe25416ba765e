"""Names for a trainer's variables that do not depend on the order in which Keras lists them.

A checkpoint keys its arrays by position, such as `generator/7`. It stores these paths beside them, so that
two weights of one shape cannot swap unnoticed when a new Keras lists them in another order.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import keras

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")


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
