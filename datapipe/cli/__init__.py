"""The `datapipe` and `datapipe-gen` commands. Each command is a module with `add_arguments` and `run`."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from datapipe._core.checks import did_you_mean
from datapipe._core.notices import printable
from datapipe._version import VERSION
from datapipe.errors import DatapipeError, UsageError

__all__: list[str] = []

COMMANDS = {
    "gen": "convert HDF5, FASTA or FASTQ files into a dataset (also: datapipe-gen)",
    "genome": "make windows of a genome, with coverage tracks as targets",
    "inspect": "show what a source file or a dataset holds",
    "plan": "show shapes, batch sizes, steps and padding before training",
    "verify": "check a dataset's files, and optionally its records against their source",
    "export": "let TFDS read a dataset in place, or write a trained model as a SavedModel",
    "demo": "convert and read a small synthetic file",
    "train": "train a GAN or a flow on a dataset",
    "sample": "draw samples from a trained model",
    "evaluate": "measure a trained model on a split, and plot its samples against the real records",
    "score": "say how typical each record of a split is to a trained model",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, 1 for a problem with the data, 2 for a wrong call, 130 after Ctrl-C."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # names that are not UTF-8 can then be pasted back
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _dispatch(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:
        # The reader of our output, such as `head`, has left; Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (DatapipeError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def main_gen(argv: Sequence[str] | None = None) -> int:
    """Runs `datapipe gen`."""
    return main(["gen", *(sys.argv[1:] if argv is None else argv)])


def _dispatch(argv: list[str]) -> None:
    if argv[:1] == ["--version"]:
        print(f"datapipe {VERSION}")
        return
    if not argv or argv[0] in ("-h", "--help"):
        lines = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: datapipe COMMAND [--help]\n\nFrom HDF5 to an accelerator.\n\n{lines}")
        if not argv:
            raise UsageError("Name a command.")
        return
    name = argv[0]
    if name not in COMMANDS:
        raise UsageError(f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} See datapipe --help.")
    command = importlib.import_module(f"datapipe.cli.{name}")
    parser = _Parser(
        prog="datapipe-gen" if name == "gen" else f"datapipe {name}",
        description=command.__doc__,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    parse = getattr(command, "parse", argparse.ArgumentParser.parse_args)
    command.run(parse(parser, argv[1:]))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)
