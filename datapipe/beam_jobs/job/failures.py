"""Explaining a job's failure, and carrying the explanation through a runner that hands back only text."""

import contextlib
import errno
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from datapipe._core.processes import WorkerDied
from datapipe.errors import DataError, DatapipeError, UsageError

RESUME = "Finished work is kept: run the same command again to resume."


class PassingFailure(DatapipeError):
    """A failure that lies with neither the input nor the call, so that the same job may succeed later."""


_KINDS = {kind.__name__: kind for kind in (DataError, UsageError, PassingFailure, DatapipeError)}
_ENVELOPE = re.compile(r"\[datapipe (\w+) ([\w%.~/-]+)\]")


def explain(error: Exception) -> DatapipeError:
    """Any error of a step as one of ours."""
    if isinstance(error, WorkerDied):
        return PassingFailure(str(error))
    if isinstance(error, DatapipeError):
        return error
    if isinstance(error, MemoryError):
        return PassingFailure("A worker ran out of memory. Use fewer --workers.")
    if not isinstance(error, OSError):
        return PassingFailure(f"A worker failed: {type(error).__name__}: {str(error).rstrip('.')}.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return PassingFailure(
            f"{error.filename} cannot be written: {error.strerror}. Free some disk space (converting needs up to "
            "twice the dataset's size, and more on a cluster; --scratch puts the shuffle's share elsewhere)."
        )
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and error.filename:
        return DatapipeError(
            f"{error.filename}: {error.strerror}. Change the permissions, or name a place that you may use."
        )
    return PassingFailure(f"{str(error).rstrip('.')}.")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the failures of disks, stores and memory into errors of ours."""
    try:
        yield
    except (OSError, MemoryError, WorkerDied) as error:
        raise explain(error) from error


@contextlib.contextmanager
def enveloped() -> Iterator[None]:
    """Adds to an error of ours an encoded copy, which `recover` finds in any runner's report."""
    try:
        with explained():
            yield
    except DatapipeError as error:
        kind = next(kind for kind in _KINDS.values() if isinstance(error, kind))
        raise kind(f"{error} [datapipe {kind.__name__} {quote(str(error), errors='replace')}]") from error


def recover(report: str) -> DatapipeError | None:
    """The error that `enveloped` put into a runner's report, if there is one."""
    match = _ENVELOPE.search(report)
    if match is None:
        return None
    return _KINDS.get(match[1], DatapipeError)(unquote(match[2]))


def failure_in(report: str) -> DatapipeError:
    """The error in a runner's report of a failed job: ours if it has one, or else its last line."""
    last_line = report.strip().rpartition("\n")[2].strip() or "no reason given"
    return recover(report) or PassingFailure(f"A worker failed: {last_line[:500].rstrip('.')}.")
