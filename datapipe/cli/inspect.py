"""Shows what a source file holds and the command that converts it, or what a dataset holds."""

import argparse
import os
from typing import Any

from datapipe._core.terminal import printable
from datapipe.cli.output import add_json_flag, print_json, print_table
from datapipe.errors import UsageError

_MOST_ROWS, _MOST_ATTRIBUTES = 200, 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE|DIR")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw a dataset's histograms and a few records (.png, .svg, .pdf)"
    )
    parser.add_argument(
        "--all", action="store_true", help="read every record of a large dataset, not a sample"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from datapipe.storage import is_remote, locate, store_for

    path = locate(args.path)
    if os.path.isdir(path) or (is_remote(path) and store_for(path).names(path)):
        from datapipe.cli.inspect_dataset import show_dataset

        show_dataset(path, args)
    elif args.plot:
        raise UsageError(
            f"--plot draws a dataset, and {args.path} is not a dataset's folder. Convert it first."
        )
    else:
        from datapipe.sources.files.file_report import inspect_source

        report = inspect_source(args.path)
        (print_json if args.json else _show_source)(report)


def _show_source(report: dict[str, Any]) -> None:
    print(printable(f"{report['path']}: {report['format']}"))
    rows: list[list[Any]] = []
    attributes: dict[str, list[str]] = {}
    for entry in report["entries"]:
        if entry["attribute"]:
            owner, _, name = entry["path"].rpartition("@")
            attributes.setdefault(owner or "/", []).append(name)
        else:
            shape = " x ".join("*" if size is None else f"{size:,}" for size in entry["shape"]) or "scalar"
            rows.append([entry["path"], entry["members"], shape, entry["type"], entry["storage"]])
    if rows:
        print_table(["dataset", "matches", "shape", "type", "storage"], rows[:_MOST_ROWS])
    if attributes:
        print()
        listed = [[owner, _some(names)] for owner, names in attributes.items()]
        print_table(["path", "attributes (PATH@NAME)"], listed[:_MOST_ROWS])
    if max(len(rows), len(attributes)) > _MOST_ROWS:
        print(f"Only the first {_MOST_ROWS} are shown; --json gives all.")
    print(printable("\n".join(["", *report["notes"], *_suggestion(report)])))


def _suggestion(report: dict[str, Any]) -> list[str]:
    """The last line is the likeliest command."""
    lines = [f"Check the command below: {report['ambiguous']}."] if report["ambiguous"] else []
    likeliest, *others = report["readings"] or [{"gives": ""}]
    for reading in others:
        lines += ["", f"Also possible, for {reading['gives']}:", f"  {reading['command']}"]
    if likeliest["gives"]:
        lines += ["", f"{'Likeliest, for' if others else 'For'} {likeliest['gives']}:"]
    return [*lines, *([] if likeliest["gives"] else [""]), report["command"]]


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_ATTRIBUTES
    return ", ".join(names[:_MOST_ATTRIBUTES]) + (f" and {more} more" if more > 0 else "")
