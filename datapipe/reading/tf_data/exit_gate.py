"""Stops `tf.data` from reading ahead before the interpreter ends, which would hang with its threads in Python."""

import atexit
import threading
import time

_MOST_WAIT_SECONDS = 10
# A thread is still in the interpreter for a moment after it has left the gate.
_QUIET_SECONDS = 0.2


class _ExitGate:
    """A `with` block around what `tf.data`'s threads do in Python."""

    def __init__(self) -> None:
        self._closed = False
        self._inside: set[int] = set()
        self._last_seen = -_QUIET_SECONDS

    def __enter__(self) -> None:
        self._last_seen = time.monotonic()
        if self._closed:
            raise StopIteration  # TensorFlow takes this for the end of the data
        self._inside.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._last_seen = time.monotonic()
        self._inside.discard(threading.get_ident())

    def close(self) -> None:
        """Lets no thread in, and waits for those that are inside."""
        self._closed = True
        deadline = time.monotonic() + _MOST_WAIT_SECONDS
        while self._is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _is_busy(self) -> bool:
        return bool(self._inside) or time.monotonic() - self._last_seen < _QUIET_SECONDS


exit_gate = _ExitGate()
atexit.register(exit_gate.close)
