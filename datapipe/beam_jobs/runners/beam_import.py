"""Using Beam in the caller's process without changing the caller's logging or warnings."""

import contextlib
import gc
import importlib
import logging
import threading
import warnings
from collections.abc import Iterator

_import_lock = threading.Lock()
_imported: set[str] = set()


def import_quietly(module: str) -> None:
    """Imports a part of Beam, which warns and logs of its optional dependencies, and adds warning filters as it loads.

    Only the first call for a module touches the filters, and it puts them back.
    """
    with _import_lock:
        if module in _imported:
            return
        collecting = gc.isenabled()
        gc.disable()  # a third of the import's time would go into looking for garbage
        logging.getLogger().addFilter(_is_not_beams)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                importlib.import_module(module)
        finally:
            logging.getLogger().removeFilter(_is_not_beams)
            if collecting:
                gc.enable()
        _imported.add(module)


def _is_not_beams(record: logging.LogRecord) -> bool:
    return "/apache_beam/" not in record.pathname


class _StandIn(logging.Handler):
    """Behaves as a root logger without handlers does: it shows the warnings that no other handler gets."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        handlers = []
        while logger:
            handlers += logger.handlers
            logger = logger.parent
        others = [handler for handler in handlers if not isinstance(handler, _StandIn)]
        is_first = handlers[:1] == [self]  # each running conversion has a stand-in
        if is_first and not others and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


@contextlib.contextmanager
def using_beam() -> Iterator[None]:
    """Beam calls `logging.basicConfig` throughout, which does nothing while the root logger has a handler."""
    root, stand_in = logging.getLogger(), _StandIn()
    root.addHandler(stand_in)
    try:
        import_quietly("apache_beam.runners.portability.fn_api_runner")
        yield
    finally:
        root.removeHandler(stand_in)
