"""The arguments of the commands that use a trained model."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datapipe.training import Run


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that datapipe train wrote")
    parser.add_argument(
        "--dataset", metavar="DIR", help="where the split is (default: the dataset that was learnt)"
    )
    add_checkpoint_arguments(parser)


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--last", action="store_true", help="use the newest checkpoint, not the one that validated best")
    add("--no-average", action="store_true", help="use the checkpoint's own weights, not their average")


def open_run(folder: str, args: argparse.Namespace) -> "Run":
    from datapipe import training

    return training.load_run(folder, averaged=not args.no_average, best=not args.last)
