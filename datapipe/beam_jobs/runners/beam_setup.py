"""Using Beam in the caller's process: importing it without side effects, and checking its options."""

import argparse
import contextlib
import gc
import importlib
import logging
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from datapipe._core.checks import did_you_mean
from datapipe.errors import UsageError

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


class UnknownOption(UsageError):
    """Keeps the word, so that the command can look among its own flags for what was meant."""

    def __init__(self, word: str, hint: str) -> None:
        super().__init__(f"{word} is no option of datapipe or of Beam.{hint} See the command's --help.")
        self.word = word


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    """The long flags in a parser's usage line."""
    return re.findall(r"(?<![\w-])--[\w-]+", parser.format_usage())


def parse_beam_options(flags: Sequence[str]) -> dict[str, Any]:
    """The options that these flags set. Import a runner first if it has options of its own."""

    def check(parser: argparse.ArgumentParser) -> None:
        parser.exit_on_error = False
        try:
            unknown = parser.parse_known_args(list(flags))[1]
        except argparse.ArgumentError as error:
            raise UsageError(f"In the Beam options: {error}.") from None
        if unknown:
            word = unknown[0].partition("=")[0]
            raise UnknownOption(word, did_you_mean(word, flags_of(parser)))

    with using_beam():
        from apache_beam.options.pipeline_options import PipelineOptions

        return PipelineOptions(list(flags)).get_all_options(drop_default=True, add_extra_args_fn=check)
