"""Running on Dataflow, on Dask, or on any other Beam runner."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence

from datapipe._core.extras import require
from datapipe.beam_jobs.job.failures import recover
from datapipe.beam_jobs.job.state import Job
from datapipe.beam_jobs.runners.beam_options import parse_options, quiet_beam
from datapipe.beam_jobs.runners.wheel import build_wheel
from datapipe.errors import DatapipeError, UsageError
from datapipe.storage import join

_DASK = "apache_beam.runners.dask.dask_runner.DaskRunner"
_ALIASES = {
    "dask": _DASK,
    "daskrunner": _DASK,
    "dataflow": "DataflowRunner",
    "dataflowrunner": "DataflowRunner",
}


def _forgo_credentials() -> None:
    """Beam's storage client ignores --no_auth, and would look for credentials at a metadata address."""
    from apache_beam.internal.gcp import auth

    auth._Credentials._credentials_init = True


class RemoteRunner:
    """Checks a runner's options when it is made, before anything is read or submitted."""

    def __init__(self, name: str, flags: Sequence[str], paths: Sequence[str], workers: int | None) -> None:
        self._name = _ALIASES.get(name.lower(), name)
        self._dataflow = self._name == "DataflowRunner"
        with quiet_beam():
            from apache_beam.runners import create_runner

            if self._name == _DASK:
                require("dask.distributed", "dask")
            if self._dataflow:
                require("google.cloud.storage", "gcp")
            try:
                self._runner = create_runner(self._name)
            except (ValueError, ImportError, AttributeError) as error:
                raise UsageError(
                    f"There is no runner {name!r}. Use local, dask, dataflow or the name of a Beam runner."
                ) from error
            self._flags = list(flags)
            given = parse_options(flags).get_all_options(drop_default=True)
        if self._name == _DASK and not {"npartitions", "partition_size"} & given.keys():
            self._flags.append("--dask_partition_size=1")
        if self._dataflow:
            if missing := [f"--{option}" for option in ("project", "region") if not given.get(option)]:
                raise UsageError(f"--runner dataflow needs {' and '.join(missing)}.")
            if local := [path for path in paths if not path.startswith("gs://")]:
                raise UsageError(
                    f"Dataflow's workers cannot reach {local[0]}: inputs, output and scratch must be gs:// paths, "
                    "not local ones. Copy files there with `gcloud storage cp`."
                )
            self._flags[:0] = [f"--max_num_workers={workers}"] * bool(workers)
        self._own_temp = self._dataflow and not given.get("temp_location")
        if given.get("no_auth"):
            _forgo_credentials()
        self._only_prepares = self._dataflow and bool(given.get("dry_run") or given.get("template_location"))

    def run(self, job: Job, tasks: int, say: Callable[[str], None]) -> bool:
        """Returns False if the options asked only for a dry run or a template."""
        with quiet_beam(), tempfile.TemporaryDirectory() as folder:
            import apache_beam as beam

            from datapipe.beam_jobs.ptransforms import build_conversion

            flags = [*self._flags, f"--extra_package={build_wheel(folder)}"]
            flags += [f"--temp_location={join(job.staged(), 'dataflow')}"] * self._own_temp
            try:
                pipeline = beam.Pipeline(self._runner, parse_options(flags))
            except ValueError as error:
                raise UsageError(f"In the Beam options: {' '.join(str(error).split())}") from error
            build_conversion(pipeline, job, tasks)
            try:
                result = pipeline.run()
            except Exception as error:
                if "[datapipe " in str(error):
                    raise recover(str(error)) from error
                raise DatapipeError(
                    f"{self._name.rpartition('.')[2]} did not take the job: {' '.join(str(error).split())[:500]}. "
                    "Check the runner's options and credentials."
                ) from error
            if self._only_prepares:
                return False
            if self._dataflow:
                say(f"Dataflow job {result.job_id()} is submitted. Waiting for it; Ctrl-C cancels it.")
            try:
                result.wait_until_finish()
            except KeyboardInterrupt:
                with contextlib.suppress(Exception):
                    result.cancel()
                raise
            except Exception as error:
                raise recover(f"{type(error).__name__}: {error}") from error
            finally:
                if self._name == _DASK:
                    result.client.close()
        return True
