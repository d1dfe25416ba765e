"""GANs and flows trained on datapipe's batches, with Keras 3 and `tf.distribute`. Needs the `train` extra.

`train` and `load_run` are the commands' equivalents. For networks of your own, write an `Objective` and
give it to a `Trainer`. Names load on first use, so that a command can check its flags without TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from datapipe._core.extras import require
from datapipe.errors import UsageError

if TYPE_CHECKING:
    from datapipe.training import layers
    from datapipe.training.devices import make_strategy
    from datapipe.training.loop import DivergedError, fit
    from datapipe.training.noise import Noise
    from datapipe.training.objective import Objective, Update
    from datapipe.training.runs.train import dry_run, train
    from datapipe.training.runs.trained import Run, load_run
    from datapipe.training.schedule import Schedule
    from datapipe.training.trainer import Trainer

__all__ = [
    "DivergedError",
    "Noise",
    "Objective",
    "Run",
    "Schedule",
    "Trainer",
    "Update",
    "dry_run",
    "fit",
    "layers",
    "load_run",
    "make_strategy",
    "train",
]

_HOMES = {
    "DivergedError": "loop",
    "Noise": "noise",
    "Objective": "objective",
    "Run": "runs.trained",
    "Schedule": "schedule",
    "Trainer": "trainer",
    "Update": "objective",
    "dry_run": "runs.train",
    "fit": "loop",
    "layers": "layers",
    "load_run": "runs.trained",
    "make_strategy": "devices",
    "train": "runs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("tensorflow", "train")
    backend = require("keras", "train").backend.backend()
    if backend != "tensorflow":
        raise UsageError(
            f"Keras runs on {backend}, and training needs tf.distribute. Set KERAS_BACKEND=tensorflow."
        )
    module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return module if name == "layers" else getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)
