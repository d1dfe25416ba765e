"""The options of the built-in models: their meaning, limits and defaults. No TensorFlow here."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from datapipe._core.checks import check_int, did_you_mean
from datapipe.errors import UsageError
from datapipe.training.data import columns
from datapipe.training.schedule import Schedule

MODELS = ("acgan", "wgan", "flow")
DEFAULT_STEPS = {"acgan": 2000, "wgan": 2000, "flow": 1000}

# The options that a resumed run may change.
ADJUSTABLE = ("learning_rate", "discriminator_learning_rate", "clip_norm", "shuffle_window")


@dataclass(frozen=True)
class Option:
    """An option that shapes a run, and so is stored with it.

    Attributes:
        help: What it means.
        kind: `int`, `float`, `bool`, `tuple` for a pair of numbers, `dict` for words by column, or the choices of
            a string.
        defaults: By model. A model that is missing here does not take the option. `setup.defaults_for` changes
            some of them to suit the data.
        zero: Whether a number may be 0. No number may be negative.
        below: What a number must stay below.
    """

    help: str
    kind: Any
    defaults: Mapping[str, Any]
    zero: bool = False
    below: float = math.inf


def _all(default: Any) -> dict[str, Any]:
    return dict.fromkeys(MODELS, default)


def _gans(default: Any) -> dict[str, Any]:
    return {"acgan": default, "wgan": default}


def _wgan_and_flow(default: Any) -> dict[str, Any]:
    return {"wgan": default, "flow": default}


OPTIONS = {
    "seed": Option(
        "of the initial weights, the order of records and all noise", int, _all(0), zero=True, below=2**63
    ),
    "precision": Option(
        "of the networks' arithmetic", ("float32", "mixed_bfloat16", "mixed_float16"), _all("float32")
    ),
    "batch_size": Option("rows of each substep, over all replicas (default: from the data)", int, _all(None)),
    "shuffle_window": Option(
        "mix this many shards at a time and read large blocks; 0 mixes all (default: 4 if remote, or else 0)",
        int,
        _all(None),
        zero=True,
    ),
    "tokens_per_batch": Option(
        "padded positions of each substep, over all replicas, for DNA or variable lengths",
        int,
        _wgan_and_flow(2048),
    ),
    "max_shapes": Option(
        "the most buckets for variable lengths; 1 pads all to one shape", int, _wgan_and_flow(8)
    ),
    "max_length": Option(
        "train on a random window of this length of longer records (default: whole records, but 1,024 for "
        "signals that reach beyond 4,096)",
        int,
        _wgan_and_flow(None),
    ),
    "layout": Option(
        "how the networks see numbers of a fixed shape (default: from the data)",
        ("vector", "sequence", "image"),
        _wgan_and_flow(None),
    ),
    "preprocess": Option("the invertible map of each value", columns.CHOICES, _all("auto")),
    "bounds": Option("limits that all values keep, and so all samples", tuple, _all(None)),
    "column": Option(
        f"treat the column with this name or number so; repeat it for others. HOW is {columns.TREATMENTS}",
        dict,
        _all(None),
    ),
    "width": Option("channels of the narrowest hidden layer", int, _all(32)),
    "depth": Option("residual blocks of each network, or couplings of the flow", int, {"wgan": 2, "flow": 6}),
    "learning_rate": Option(
        "Adam's, for the generator or the flow", float, {"acgan": 1e-3, "wgan": 4e-4, "flow": 2e-3}
    ),
    "discriminator_learning_rate": Option(
        "Adam's, for the discriminator", float, {"acgan": 2e-4, "wgan": 2e-3}
    ),
    "clip_norm": Option(
        "the largest norm of the whole batch's gradient; 0 for no limit",
        float,
        _gans(0.0) | {"flow": 1.0},
        zero=True,
    ),
    "average_decay": Option(
        "how much of the averaged weights each step keeps", float, _all(0.99), zero=True, below=1
    ),
    "discriminator_steps": Option("the discriminator's substeps in a step", int, {"acgan": 1, "wgan": 3}),
    "generator_steps": Option("the generator's substeps in a step", int, _gans(1)),
    "joint": Option("pair substeps, taking both gradients from one forward pass", bool, _gans(False)),
    "noise": Option("the distribution of the generator's noise", ("normal", "uniform"), _gans("normal")),
    "noise_size": Option(
        "noise values for each record (default: 32), or each position (8)", int, _gans(None)
    ),
    "direct_noise": Option(
        "the scale of the noise that each value starts from, and the generator corrects (default: 1 for vectors "
        "and sparse images of up to 64 values, or else 0)",
        float,
        _gans(None),
        zero=True,
    ),
    "landmarks": Option(
        "random positions marked for the generator in each sequence", int, {"wgan": 1}, zero=True
    ),
    "label_smoothing": Option(
        "taken from the targets of real images and of classes", float, {"acgan": 0.0}, zero=True, below=1
    ),
    "pixel_range": Option(
        "scale images from this range to that of a tanh (default: the data's range for pixels of whole numbers, "
        "while other images are preprocessed)",
        tuple,
        _gans(None),
    ),
    "brightness": Option(
        "the largest random shift, as a share of the pixel range", float, {"acgan": 0.0}, zero=True, below=1
    ),
    "contrast": Option(
        "the largest random change of contrast, as a share", float, {"acgan": 0.0}, zero=True, below=1
    ),
    "penalty_weight": Option("of the gradient penalty", float, {"wgan": 10.0}, zero=True),
    "coupling": Option(
        "the map of a coupling (default: affine for DNA and pixels, autoregressive for short vectors, "
        "or else spline)",
        ("autoregressive", "spline", "affine"),
        {"flow": None},
    ),
    "dropout": Option(
        "the rate within the couplings' networks (default: from the data)",
        float,
        {"flow": None},
        zero=True,
        below=1,
    ),
}


def flag(name: str) -> str:
    """The command-line spelling of an option."""
    return "--" + name.replace("_", "-")


def check_options(model: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in `given` that are not None, in the form in which they are stored."""
    if model not in MODELS:
        raise UsageError(
            f"There is no model {model!r}.{did_you_mean(model, MODELS)} Use {', '.join(MODELS)}."
        )
    checked = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise UsageError(
                f"There is no option {name!r}.{did_you_mean(name, OPTIONS)} See datapipe train --help."
            )
        if value is None:
            continue
        option = OPTIONS[name]
        if model not in option.defaults:
            raise UsageError(
                f"{flag(name)} is for {' and '.join(option.defaults)}, not {model}. Leave it out."
            )
        checked[name] = _CHECKS.get(option.kind, _choice)(flag(name), option, value)
    return checked


def with_defaults(model: str, checked: Mapping[str, Any]) -> dict[str, Any]:
    """Every option of the model."""
    defaults = {name: option.defaults[model] for name, option in OPTIONS.items() if model in option.defaults}
    return defaults | dict(checked)


def schedule_of(options: Mapping[str, Any]) -> Schedule:
    """The substeps that the options ask for."""
    if "discriminator_steps" not in options:
        return Schedule(discriminator=0)
    return Schedule(options["discriminator_steps"], options["generator_steps"], options["joint"])


def _number(name: str, option: Option, value: Any) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and (value > 0 or (option.zero and value == 0)) and value < option.below):
        upper = "finite" if option.below == math.inf else f"below {option.below}"
        raise UsageError(
            f"{name} must be {'at least' if option.zero else 'above'} 0 and {upper}, not {value!r}."
        )
    return option.kind(value)


def _whole(name: str, option: Option, value: Any) -> float:
    return _number(name, option, check_int(name, value, minimum=0 if option.zero else 1))


def _range(name: str, _: Option, value: Any) -> list[float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"{name} must be two finite numbers, the lower first, not {value!r}.")
    return [low, high]


def _choice(name: str, option: Option, value: Any) -> Any:
    choices = (False, True) if option.kind is bool else option.kind
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")
    return value


def _by_column(name: str, _: Option, value: Any) -> dict[str, str]:
    """From a dict, or from the command's "NAME=HOW" words."""
    if isinstance(value, list | tuple) and all(isinstance(word, str) and "=" in word for word in value):
        value = dict(word.rsplit("=", 1) for word in value)
    if not isinstance(value, Mapping) or not all(isinstance(how, str) for how in value.values()):
        raise UsageError(
            f"{name} takes a column and its treatment, as in {name} 3=levels or column={{3: 'levels'}}, not {value!r}."
        )
    for column, how in value.items():
        columns.Treatment.parse(str(column), how)
    return {str(column): how for column, how in value.items()}


_CHECKS: dict[Any, Callable[[str, Option, Any], Any]] = {
    int: _whole,
    float: _number,
    tuple: _range,
    dict: _by_column,
}
