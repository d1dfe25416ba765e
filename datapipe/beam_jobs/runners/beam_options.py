"""Importing Beam quietly, and checking its options, of which Beam itself would only warn."""

import argparse
import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from datapipe._core.checks import did_you_mean
from datapipe.errors import UsageError

# Beam imports these if it can, and works without them.
_CONNECTORS = (
    *("apitools", "bson", "google.cloud.dataflow", "pandas", "pyarrow", "apache_beam.io.gcp.bigquery"),
    *(
        "apache_beam.io.gcp.gcsfilesystem",
        "apache_beam.io.aws.s3filesystem",
        "apache_beam.io.hadoopfilesystem",
    ),
)


class UnknownOption(UsageError):
    """Keeps the word, so that the command can look among its own flags for what was meant."""

    def __init__(self, word: str, hint: str) -> None:
        super().__init__(f"{word} is no option of datapipe-gen or of Beam.{hint} See datapipe-gen --help.")
        self.word = word


@contextlib.contextmanager
def without_connectors() -> Iterator[None]:
    """Halves the time that importing Beam takes, by hiding what a local conversion never uses.

    Beam then lacks those connectors for good, so this is only for processes that are ours.
    """
    hidden = [name for name in _CONNECTORS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def quiet_beam() -> Iterator[None]:
    """Beam logs a great deal, and configures the root logger when it is imported."""
    root = logging.getLogger()
    handlers, level, disabled = root.handlers[:], root.level, root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
        logging.disable(disabled)


def parse_options(flags: Sequence[str]) -> Any:
    """PipelineOptions of exactly these flags. Import a runner first if it has options of its own."""
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    class Strict(_BeamArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UsageError(f"In the Beam options: {message}.")

    parser: argparse.ArgumentParser = Strict(allow_abbrev=False, conflict_handler="resolve")
    for options in PipelineOptions.__subclasses__():
        options._add_argparse_args(parser)
    if unknown := parser.parse_known_args(list(flags))[1]:
        word = unknown[0].partition("=")[0]
        raise UnknownOption(word, did_you_mean(word, parser._option_string_actions))
    return PipelineOptions(list(flags))
