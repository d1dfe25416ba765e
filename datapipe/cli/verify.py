"""Reads a whole dataset, and names each file that is missing, truncated, swapped or altered."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple

from datapipe._core.notices import counted, printable
from datapipe.cli.output import add_json_flag, print_json, print_table
from datapipe.errors import DataError
from datapipe.format.manifest import MANIFEST, Manifest, read_manifest
from datapipe.format.verify import find_damage
from datapipe.sources.genome.leakage import Leakage, find_leakage
from datapipe.storage import locate

_HEADINGS = (
    "Split",
    "Against",
    "Windows",
    "Overlapping targets",
    "Targets inside inputs",
    "Overlapping inputs",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("datasets", nargs="+", metavar="DIR", help="a dataset's folder: local, gs:// or s3://")
    add("--source", action="store_true", help="also compare every record with its source")
    add(
        "--leakage",
        action="store_true",
        help="count windows that overlap another split's, in any of the datasets",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:

    folders = list(dict.fromkeys(map(locate, args.datasets)))

    def entry(folder: str, file: str, problem: str) -> dict[str, str]:
        return {"file": file, "problem": problem} | ({"dataset": folder} if len(folders) > 1 else {})

    datasets = {}
    for folder in folders:
        try:
            datasets[folder] = read_manifest(folder)
        except DataError as error:
            if args.json:
                print_json({"ok": False, "problems": [entry(folder, MANIFEST, str(error))]})
            raise

    listed, failures, lines = [], [], []
    all_records = all_files = 0
    for folder, manifest in datasets.items():
        problems, remedy = _find_problems(folder, manifest, args.source)
        records = sum(split.records for split in manifest.splits.values())
        files = len(list(manifest.files()))
        all_records, all_files = all_records + records, all_files + files
        listed += [entry(folder, file, problem) for file, problem in problems]
        lines += [f"{problem}." for _, problem in problems]
        if problems:
            failures.append(f"{folder} fails verification. {remedy}")
        else:
            compared = ", equal to their source" if args.source else ""
            lines.append(f"{folder} is sound: {counted(records, 'record')} in {files:,} files{compared}.")
    leakage = {}
    if args.leakage and not failures:
        leakage = _report_leakage(datasets, as_json=args.json)

    if args.json:
        print_json(
            {"ok": not listed, "records": all_records, "files": all_files, "problems": listed, **leakage}
        )
    else:
        for line in lines:
            print(printable(line))
    if failures:
        raise DataError(" ".join(failures))


def _find_problems(folder: str, manifest: Manifest, with_source: bool) -> tuple[list[tuple[str, str]], str]:
    """Each file with what is wrong with it, and the remedy."""

    problems: list[tuple[str, str]] = list(find_damage(folder, manifest))
    if problems or not with_source:
        return problems, "Copy these files again, or convert the dataset anew."
    from datapipe.sources.verify_source import find_differences

    remedy = "The source has changed since the conversion: convert it again with --overwrite."
    return list(find_differences(folder, manifest)), remedy


def _report_leakage(datasets: Mapping[str, Manifest], as_json: bool) -> dict[str, object]:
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
