"""Adds the metadata with which `tfds.builder_from_directory(DIR)` reads the shards in place."""

import argparse

from datapipe.cli.output import add_json_flag, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR")
    parser.add_argument("--to", required=True, choices=["tfds"])
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from datapipe.format.tfds import export_tfds
    from datapipe.storage import locate

    folder = locate(args.dataset)
    files = export_tfds(folder)
    if args.json:
        print_json({"files": files})
    else:
        print(f"Wrote {' and '.join(files)}. Read the dataset with tfds.builder_from_directory({folder!r}).")
