"""The report of `datapipe verify --leakage`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple

from datapipe.cli.output import print_table
from datapipe.format.manifest import Manifest
from datapipe.sources.genome.leakage import Leakage, find_leakage

_HEADINGS = (
    "Split",
    "Against",
    "Windows",
    "Overlapping targets",
    "Targets inside inputs",
    "Overlapping inputs",
)


def report_leakage(datasets: Mapping[str, Manifest], as_json: bool) -> dict[str, object]:
    """Gives the entries for the JSON report. Without `as_json`, it prints them as a table."""
    rows = find_leakage(datasets)
    if not as_json:
        _print_leakage(rows)
    entries = [
        {"split": row.split, "other": row.other, "windows": row.windows, **asdict(row.overlaps)}
        for row in rows
    ]
    return {"leakage": entries}


def _print_leakage(rows: Sequence[Leakage]) -> None:
    if not rows:
        print("There is only one split, so there is nothing to compare.")
        return
    print_table(_HEADINGS, [(row.split, row.other, row.windows, *astuple(row.overlaps)) for row in rows])
    if any(row.overlaps.overlapping_inputs for row in rows):
        print("Each count is of the split's windows that share at least one base with a window of the other.")
    else:
        print("No window shares a base with a window of another split.")
