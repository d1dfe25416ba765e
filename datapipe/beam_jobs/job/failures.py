"""Carrying a worker's explanation through a runner, which hands back only the text of a traceback."""

import contextlib
import errno
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from datapipe.errors import DataError, DatapipeError, UsageError

RESUME = "Finished work is kept: run the same command again to resume."
_KINDS = {kind.__name__: kind for kind in (DataError, UsageError, DatapipeError)}
_MARK = re.compile(r"\[datapipe (\w+) ([\w%.~/-]+)\]")


def explain(error: OSError | MemoryError) -> DatapipeError:
    if isinstance(error, MemoryError):
        return DatapipeError(f"A worker ran out of memory. Use fewer --workers. {RESUME}")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DatapipeError(
            f"{error.filename} cannot be written: {error.strerror}. Free some disk space (converting needs up to "
            f"twice the dataset's size, and more on a cluster; --scratch puts the shuffle's share elsewhere). {RESUME}"
        )
    return DatapipeError(f"{str(error).rstrip('.')}. {RESUME}")


@contextlib.contextmanager
def marked() -> Iterator[None]:
    """Puts an error that we can explain into a form that `recover` finds in any runner's report."""
    try:
        yield
    except (DatapipeError, OSError, MemoryError) as cause:
        error = cause if isinstance(cause, DatapipeError) else explain(cause)
        kind = next(kind for kind in _KINDS.values() if isinstance(error, kind))
        raise kind(f"{error} [datapipe {kind.__name__} {quote(str(error), errors='replace')}]") from cause


def recover(report: str) -> DatapipeError:
    if match := _MARK.search(report):
        return _KINDS.get(match[1], DatapipeError)(unquote(match[2]))
    last = next((line.strip() for line in reversed(report.splitlines()) if line.strip()), "no reason given")
    return DatapipeError(f"A worker failed: {last[:500].rstrip('.')}. {RESUME}")
