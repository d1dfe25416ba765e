"""Checking Beam's options, of which Beam itself would only warn."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from datapipe._core.checks import did_you_mean
from datapipe.beam_jobs.runners.beam_import import using_beam
from datapipe.errors import UsageError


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
