"""A job's working files, through which its steps hand each other everything but small names and numbers.

Every file appears whole or not at all, and has the same bytes whoever writes it. So a step may run twice, and
a rerun keeps what is there.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any

from datapipe.errors import DatapipeError
from datapipe.format.manifest import STAGING
from datapipe.storage import join, store_for

SETTINGS = "settings.json"
PLACEMENT = "placement.json"  # the choices of the latest run that do not affect the result
SEAL = "seal.json"  # present once the new dataset is wholly staged


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        key: a hash of the inputs and the settings, so that the files of two jobs never mix.
        scratch: the folder of the shuffle's files.
        attempt: tells apart the runs of one job.
        steps_run_once: whether the runner never repeats a step, so that what a step has used up can be freed.
    """

    output: str
    key: str
    scratch: str
    attempt: str
    steps_run_once: bool = False

    def staged(self, *names: str) -> str:
        return join(self.output, STAGING, self.key, *names)

    def spilled(self, *names: str) -> str:
        return join(self.scratch, *names)

    @property
    def sealed(self) -> bool:
        return exists(self.staged(SEAL))

    @property
    def settings(self) -> dict[str, Any]:
        return self.load_once(self.staged(SETTINGS))

    def load_once(self, path: str) -> Any:
        return _load_once(path, self)

    def load(self, path: str) -> Any:
        try:
            return json.loads(store_for(path).read(path))
        except FileNotFoundError:
            raise DatapipeError(
                f"{path} has vanished: another job was started on {self.output}, or the file was removed. "
                "Run the command again once nothing else writes there."
            ) from None
        except ValueError:
            raise self.start_over(path) from None

    def start_over(self, path: str, trouble: str = "is a working file, and damaged") -> DatapipeError:
        """Makes the next run begin anew, and gives the error that says so."""
        store_for(self.output).delete(self.staged(SETTINGS))
        return DatapipeError(f"{path} {trouble}. Run the command again; it will start over.")


@functools.lru_cache(maxsize=4)
def _load_once(path: str, job: Job) -> Any:
    return job.load(path)


def exists(path: str) -> bool:
    return store_for(path).stat(path) is not None


def save(path: str, value: Any) -> None:
    store_for(path).write(path, json.dumps(value).encode())
