"""Reads a whole dataset, and names each file that is missing, truncated, swapped or altered."""

import argparse

from datapipe._core.terminal import printable
from datapipe.cli.output import add_json_flag, print_json
from datapipe.errors import DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="the dataset's folder: local, gs:// or s3://")
    parser.add_argument("--source", action="store_true", help="also compare every record with its source")
    parser.add_argument("--leakage", action="store_true", help="count windows that overlap another split's")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from datapipe.format.manifest import MANIFEST, read_manifest
    from datapipe.format.verify import find_damage
    from datapipe.sources.wording import counted
    from datapipe.storage import locate

    folder = locate(args.dataset)
    try:
        manifest = read_manifest(folder)
    except DataError as error:
        if args.json:
            print_json({"ok": False, "problems": [{"file": MANIFEST, "problem": str(error)}]})
        raise

    problems: list[tuple[str, str]] = list(find_damage(folder, manifest))
    remedy = "Copy these files again, or convert the dataset anew."
    if args.source and not problems:
        from datapipe.sources.verify_source import find_differences

        problems = list(find_differences(folder, manifest))
        remedy = "The source has changed since the conversion: convert it again with --overwrite."
    leakage = {}
    if args.leakage and not problems:
        from datapipe.cli.verify_leakage import report_leakage

        leakage = report_leakage(folder, manifest, as_json=args.json)

    records = sum(split.records for split in manifest.splits.values())
    files = len(list(manifest.files()))
    if args.json:
        listed = [{"file": file, "problem": problem} for file, problem in problems]
        print_json({"ok": not problems, "records": records, "files": files, "problems": listed, **leakage})
    elif problems:
        for _, problem in problems:
            print(printable(f"{problem}."))
    else:
        compared = ", equal to their source" if args.source else ""
        print(printable(f"{folder} is sound: {counted(records, 'record')} in {files:,} files{compared}."))
    if problems:
        raise DataError(f"{folder} fails verification. {remedy}")
