"""Shows what a source file holds and the command that converts it, or what a dataset holds."""

import argparse
import os
from collections.abc import Iterator
from typing import Any

from datapipe._core.notices import printable
from datapipe.cli.output import add_json_flag, print_json, print_table
from datapipe.dataset.summary import DatasetReport
from datapipe.errors import UsageError
from datapipe.storage import is_remote, locate, store_for

_MOST_CLASS_ROWS = 24
_RANGE = ("min", "max", "mean", "std")
Splits = dict[str, dict[str, Any]]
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

    path = locate(args.path)
    if os.path.isdir(path) or (is_remote(path) and store_for(path).names(path)):
        _show_dataset(path, args)
    elif args.plot:
        raise UsageError(
            f"--plot draws a dataset, and {args.path} is not a dataset's folder. Convert it first."
        )
    else:
        from datapipe.sources.files.suggestions import inspect_source

        report = inspect_source(args.path)
        (print_json if args.json else _show_source)(report)


def _show_dataset(folder: str, args: argparse.Namespace) -> None:
    report = DatasetReport(folder, read_all=args.all)
    if args.plot:
        from datapipe.cli.plots import draw_dataset

        draw_dataset(args.plot, report)
    (print_json if args.json else _print_report)(report.to_json())


def _print_report(report: dict[str, Any]) -> None:
    splits, record = report["splits"], report["record"]
    skipped = report["counts"]["skipped"]
    keys = [
        key for key in ("series", "steps", "records", "shards", "bytes") if key in splits[record["split"]]
    ]
    more = "series, stored in pieces" if "series" in keys else f"{skipped:,} skipped"
    print(printable(f"{report['path']}: a dataset of format {report['format_version']}, {more}"))
    print_table(["split", *keys], [[name, *map(split.get, keys)] for name, split in splits.items()])
    lengths = [
        [name, field, *marks.values()]
        for name, split in splits.items()
        for field, marks in split["lengths"].items()
    ]
    _print_section(["split", "lengths of", "least", "median", "99%", "most", "total"], lengths)
    ranges = [row for field in report["fields"] for row in _range_rows(field, splits)]
    _print_section(["values of", "split", "least", "most", "mean", "std", "zeros", "NaN", "infinite"], ranges)
    for field in report["fields"]:
        _print_classes(field, splits)
    values = [[name, kind, record["values"][name]] for name, kind in report["fields"].items()]
    _print_section(["field", "type", f"record 0 of {record['split']}"], values)
    origin = ", ".join(f"{key} {value}" for key, value in record["source"].items())
    print(printable(f"\nThat record is from {origin}."))
    read, stored = (sum(split[key] for split in splits.values()) for key in ("records_read", "records"))
    if read < stored:
        print(f"Values and classes are those of {read:,} of the {stored:,} records. --all reads every one.")


def _print_section(headings: list[str], rows: list[list[Any]]) -> None:
    if rows:
        print()
        print_table(headings, rows)


def _range_rows(field: str, splits: Splits) -> Iterator[list[Any]]:
    """A row for each split, and for the first split also one for each channel."""
    for number, (name, split) in enumerate(splits.items()):
        found = split["values"][field]
        if "min" not in found:
            return
        zeros = found["zeros"] / max(found["count"], 1)
        yield [field, name, *_range_cells(found), zeros, found["nan"], found["infinite"]]
        for channel, of_channel in enumerate(found.get("channels", []) if number == 0 else []):
            title = of_channel.get("track", f"channel {channel}")
            yield [f"  {title}", name, *_range_cells(of_channel), None, None, None]


def _range_cells(found: dict[str, Any]) -> list[Any]:
    return [_number(found[key]) for key in _RANGE]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    is_plain = isinstance(value, int) or 1e3 <= abs(value) < 1e9
    return f"{value:,.0f}" if is_plain else f"{value:.4g}"


def _print_classes(field: str, splits: Splits) -> None:
    """A column of counts and one of shares for each split. Of many classes, the commonest and the rarest."""
    counted = {
        name: split["values"][field] for name, split in splits.items() if "classes" in split["values"][field]
    }
    if next(iter(splits)) not in counted:
        return
    classes = list(dict.fromkeys(name for found in counted.values() for name in found["classes"]))
    rows = []
    for name in classes:
        counts = [(found["classes"].get(name, 0), found["count"]) for found in counted.values()]
        rows.append([name, *(cell for count, total in counts for cell in (count, count / total))])
    if len(rows) > _MOST_CLASS_ROWS:
        rows.sort(key=lambda row: -sum(row[1::2]))
        half = _MOST_CLASS_ROWS // 2
        gap = [f"({len(rows) - 2 * half:,} more)", *[None] * 2 * len(counted)]
        rows = [*rows[:half], gap, *rows[-half:]]
    _print_section([field, *(heading for name in counted for heading in (name, ""))], rows)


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
