"""What `datapipe inspect` prints for a dataset."""

import argparse
from collections.abc import Iterator
from typing import Any

from datapipe._core.terminal import printable
from datapipe.cli.output import print_json, print_table
from datapipe.dataset.report import DatasetReport

_MOST_CLASS_ROWS = 24
_RANGE = ("min", "max", "mean", "std")

Splits = dict[str, dict[str, Any]]


def show_dataset(folder: str, args: argparse.Namespace) -> None:
    report = DatasetReport(folder, read_all=args.all)
    if args.plot:
        from datapipe.cli.inspect_plot import draw_dataset

        draw_dataset(args.plot, report)
    (print_json if args.json else _print_report)(report.to_json())


def _print_report(report: dict[str, Any]) -> None:
    splits, record = report["splits"], report["record"]
    skipped = report["counts"]["skipped"]
    print(printable(f"{report['path']}: a dataset of format {report['format_version']}, {skipped:,} skipped"))
    sizes = [[name, split["records"], split["shards"], split["bytes"]] for name, split in splits.items()]
    print_table(["split", "records", "shards", "bytes"], sizes)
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
