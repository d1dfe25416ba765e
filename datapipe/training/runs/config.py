"""`RUN/run.json`: all that is needed, beside a checkpoint, to build a run's model and find its batches."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from datapipe._core import typed_json
from datapipe._version import VERSION
from datapipe.batching import Buckets
from datapipe.errors import DataError
from datapipe.storage import join, store_for
from datapipe.training.checkpoints import RUN_FORMAT, check_format
from datapipe.training.data.spec import SEQUENCE, DataSpec, layout_by_shape
from datapipe.training.runs.model_options import DEFAULT_STEPS, check_options, with_defaults

FILE = "run.json"


def is_foreign(run: str) -> bool:
    """Whether `run` is a file, or a folder that holds something other than a run, even a damaged one."""
    store = store_for(run)
    names = [name for name in store.names(run) if not name.startswith(".")]
    if FILE not in names:
        return bool(names) or os.path.isfile(run)
    try:
        content = json.loads(store.read(join(run, FILE)))
    except ValueError:
        return False
    # Other experiment trackers write a run.json too.
    return not (isinstance(content, dict) and {"format", "written_by"} <= set(content))


@dataclass(frozen=True)
class RunConfig:
    """How a run of a built-in model was set up.

    Attributes:
        options: Every option of the model, defaults included, so that new defaults change no old run.
        fingerprint: Of the split's records.
        batching: The buckets, or the rows of a global batch.
        default_steps: The step to stop at when none is named.
        validation_split: The split that chooses the best checkpoint, if any.
        validation_fingerprint: Of its records.
    """

    model: str
    options: dict[str, Any]
    spec: DataSpec
    dataset: str
    split: str
    fingerprint: str
    batching: Buckets | int
    default_steps: int
    validation_split: str | None = None
    validation_fingerprint: str | None = None

    def write(self, run: str) -> None:
        content = {"format": RUN_FORMAT, "written_by": VERSION, **asdict(self)}
        store_for(run).write(join(run, FILE), json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, run: str) -> "RunConfig | None":
        """None if the folder holds no run."""
        path, store = join(run, FILE), store_for(run)
        if store.stat(path) is None or is_foreign(run):
            return None
        try:
            content = json.loads(store.read(path))
            version = content.pop("format")
            check_format(path, version)
            if version == 1:
                _upgrade_format_1(content)
            del content["written_by"]
            model, batching = content["model"], content["batching"]
            check_options(model, content["options"])
            content["options"] = with_defaults(model, content["options"])
            content["spec"] = typed_json.from_plain(DataSpec, content["spec"])
            content["batching"] = batching if isinstance(batching, int) else Buckets(**batching)
            return cls(**content)
        except DataError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is damaged ({error!r}). Restore a copy, or train afresh.") from error


def _upgrade_format_1(content: dict[str, Any]) -> None:
    """Spells out what format 1 had no choice of."""
    spec = content["spec"] = content.pop("subject")
    spec["layout"] = SEQUENCE if spec["dna"] else layout_by_shape(spec["shape"])
    content["default_steps"] = DEFAULT_STEPS[content["model"]]
    content["options"]["shuffle_window"] = 0
    if content["model"] == "flow":
        content["options"]["coupling"] = "affine"
    if content["model"] == "flow" and not spec["dna"]:
        content["options"]["preprocess"] = "none"
