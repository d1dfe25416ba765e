"""What the commands that write a dataset share: their flags, Beam's flags, signals and the JSON summary."""

import argparse
import atexit
import contextlib
import gc
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from datapipe._core.checks import did_you_mean
from datapipe.cli.output import print_json

if TYPE_CHECKING:
    from datapipe.sources.source import Source


def add_running_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="DIR", help="the dataset's folder")
    add("--num-shards", type=int, metavar="N", help="per split (default: about 128 MiB each)")
    add("--seed", type=int, default=0, metavar="N", help="of the shuffle and the holdout (default: 0)")
    add("--no-shuffle", action="store_true", help="store the records in source order")
    add("--skip-bad-records", action="store_true", help="list bad records in skipped.jsonl and go on")
    add("--compress", action="store_true", help="store each field that gains by it as a zlib stream")
    add("--append", action="store_true", help="add to the dataset in DIR, whose records stay as they are")
    add("--overwrite", action="store_true", help="replace the dataset in DIR, once the new one is whole")
    add("--runner", default="local", metavar="NAME", help="local (default), dask, dataflow or a Beam runner")
    add("--workers", type=int, metavar="N", help="processes (default: one per core)")
    add("--scratch", metavar="DIR", help="where the shuffle's temporary files go")
    add("--quiet", action="store_true", help="print only errors")
    add("--json", action="store_true", help="print only the summary, as JSON")


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Keeps the flags that the command does not know, for Beam."""
    args, others = parser.parse_known_intermixed_args(argv)
    args.beam_options = others
    args.parser = parser
    return args


@contextlib.contextmanager
def as_command(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Treats a scheduler's SIGTERM like Ctrl-C, and suggests the command's own flags for a mistyped one."""
    from datapipe.beam_jobs.runners.beam_setup import UnknownOption, flags_of

    atexit.register(gc.freeze)  # or else Python searches all of Beam's objects for garbage as it exits
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except UnknownOption as error:
        hint = did_you_mean(error.word, [*flags_of(parser), "--output", "--field"])
        if hint:
            raise UnknownOption(error.word, hint) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def run_conversion(args: argparse.Namespace, open_source: Callable[[], "Source"]) -> None:
    """Writes a source that has divided its records itself."""
    from datapipe.beam_jobs.conversion import Conversion
    from datapipe.beam_jobs.job import RunOptions, WriteOptions

    keywords = keywords_of(args) | {"holdout": None, "assign": None, "split_by": None}
    with as_command(args.parser):
        conversion = Conversion(args.output, WriteOptions.among(keywords), RunOptions.among(keywords))
        summary = conversion.run(open_source)
    if args.json:
        print_json(summary)


def keywords_of(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as keywords of `datapipe.convert`."""
    keywords = {name: value for name, value in vars(args).items() if name not in ("json", "parser")}
    return keywords | {"quiet": args.quiet or args.json}
