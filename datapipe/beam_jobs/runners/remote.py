"""Running on Dask, or on any other Beam runner, whose workers get a wheel of the running datapipe."""

import base64
import contextlib
import hashlib
import tempfile
import threading
import zipfile
from collections.abc import Iterator, Sequence
from concurrent import futures
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.version import Version

import datapipe
from datapipe._core.extras import require
from datapipe._version import VERSION
from datapipe.beam_jobs.job import Job, RunOptions, enveloped, failure_in, recover
from datapipe.beam_jobs.lock import FolderLock, LockLost
from datapipe.beam_jobs.runners.beam_setup import import_quietly, parse_beam_options, using_beam
from datapipe.beam_jobs.stages import Stage
from datapipe.errors import DatapipeError, UsageError

_NAME = "datapipe_tfrecord"
_WORKERS_EXTRAS = ("bigwig", "gcp", "aws")
if TYPE_CHECKING:
    from apache_beam import Pipeline
    from apache_beam.runners.runner import PipelineResult
_LOCK_CHECK_SECONDS = 2


class RemoteRunner:
    """Any Beam runner, by name. Checks its options when it is made, before anything is read or submitted."""

    def __init__(self, name: str, options: RunOptions) -> None:
        self._name = name.rpartition(".")[2]
        with using_beam():
            from apache_beam.runners import create_runner

            try:
                self._runner = create_runner(name)
            except (ValueError, ImportError, AttributeError) as error:
                raise UsageError(
                    f"There is no runner {name!r}. Use local, dask, dataflow or the name of a Beam runner."
                ) from error
        self._flags = list(options.beam_options)
        self.given = parse_beam_options(self._flags)

    def check_paths(self, paths: Sequence[str]) -> None:
        """Raises for a path that the workers are known not to reach."""

    def run(self, job: Job, stages: Sequence[Stage], size: int, lock: FolderLock) -> bool:
        """Runs the stages. Returns False if the options asked only for a dry run or a template."""
        with using_beam():
            self._wait(self._submit(job, stages, self._flags), lock)
        return True

    def _new_pipeline(self, flags: list[str]) -> "Pipeline":
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        try:
            return beam.Pipeline(self._runner, PipelineOptions(flags))
        except ValueError as error:
            raise UsageError(f"In the Beam options: {' '.join(str(error).split())}") from error

    def _submit(self, job: Job, stages: Sequence[Stage], flags: list[str]) -> "PipelineResult":
        from datapipe.beam_jobs.graph import OnBeamWorker, run_from_start

        with tempfile.TemporaryDirectory() as folder:
            pipeline = self._new_pipeline([*flags, f"--extra_package={build_wheel(folder)}"])
            run_from_start(pipeline, OnBeamWorker(job, stages, lambda _job: enveloped()))
            try:
                return pipeline.run()
            except Exception as error:
                # Some runners do the whole job in this call.
                raise recover(str(error)) or DatapipeError(
                    f"{self._name} did not take the job: {' '.join(str(error).split())[:500].rstrip('.')}. "
                    "Check the runner's options and credentials."
                ) from error

    def _wait(self, result: "PipelineResult", lock: FolderLock) -> None:
        """Waits in another thread, so that this one can watch the lock."""
        ended: futures.Future[Exception | None] = futures.Future()

        def wait_for_result() -> None:
            try:
                result.wait_until_finish()
                ended.set_result(None)
            except BaseException as error:
                ended.set_result(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        threading.Thread(target=wait_for_result, daemon=True).start()
        try:
            while not futures.wait([ended], _LOCK_CHECK_SECONDS).done:
                lock.check()
        except (KeyboardInterrupt, LockLost):
            with contextlib.suppress(NotImplementedError):
                result.cancel()
            raise
        error = ended.result()
        if error is not None:
            raise failure_in(f"{type(error).__name__}: {error}") from error


class DaskRunner(RemoteRunner):
    def __init__(self, options: RunOptions) -> None:
        require("dask.distributed", "dask")
        with using_beam():
            import_quietly("apache_beam.runners.dask.dask_runner")
        super().__init__("apache_beam.runners.dask.dask_runner.DaskRunner", options)
        if not {"npartitions", "partition_size"} & self.given.keys():
            self._flags.append("--dask_partition_size=1")

    def _wait(self, result: "PipelineResult", lock: FolderLock) -> None:
        with contextlib.closing(result.client):
            super()._wait(result, lock)


def build_wheel(folder: str) -> str:
    """Writes the wheel into a folder, and gives its path.

    It is made from the imported files, so it is the same code however that was installed, and needs neither a
    source tree nor a build tool nor the network.
    """
    try:
        requirements = metadata.requires(_NAME) or []
    except metadata.PackageNotFoundError:
        raise UsageError(
            "datapipe must be installed to be sent to workers. In its checkout: pip install ."
        ) from None
    package = Path(datapipe.__file__).parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*.py"))
    }
    info = f"{_NAME}-{VERSION}.dist-info"
    heading = ["Metadata-Version: 2.1", "Name: datapipe-tfrecord", f"Version: {VERSION}"]
    needs = [f"Requires-Dist: {requirement}" for requirement in dict.fromkeys(_pinned(requirements))]
    files[f"{info}/METADATA"] = "\n".join([*heading, *needs, ""]).encode()
    files[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: datapipe\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}"
        for name, data in files.items()
    ]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    path = Path(folder, f"{_NAME}-{VERSION}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return str(path)


def _pinned(requirements: list[str]) -> Iterator[str]:
    """The requirements of a plain install and of the workers' extras, at the versions that are installed here."""
    for text in requirements:
        requirement = Requirement(text)
        marker = requirement.marker
        is_plain = not marker or marker.evaluate({"extra": ""})
        if marker and not is_plain and not any(marker.evaluate({"extra": name}) for name in _WORKERS_EXTRAS):
            continue
        try:
            # A local build such as 1.0+mkl is on no index.
            yield f"{requirement.name}=={Version(metadata.version(requirement.name)).public}"
        except metadata.PackageNotFoundError:
            if is_plain:
                yield text
