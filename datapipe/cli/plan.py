"""Shows the shapes, batch sizes, steps and padding that fitted buckets give, beside the alternatives."""

import argparse

from datapipe.cli.output import add_json_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DIR")
    add("--split", default="train", metavar="NAME")
    add("--max-shapes", type=int, default=8, metavar="N", help="default: 8")
    add(
        "--tokens-per-batch",
        type=int,
        metavar="N",
        help="of a global batch (default: 65536 for each replica, or less if the dataset is small)",
    )
    add(
        "--preset",
        choices=["tpu", "gpu"],
        help="multiples of 8 rows for each replica, and of 128 or 8 positions",
    )
    add("--replicas", type=int, default=1, metavar="N", help="batch sizes are multiples of this")
    add("--batch-multiple", type=int, metavar="N", help="instead of what --preset and --replicas give")
    add("--length-multiple", type=int, metavar="N", help="default: 8, or the preset's")
    add("--max-length", type=int, metavar="N", help="longer records are treated as --too-long says")
    add("--too-long", default="error", metavar="MODE", help="error, drop, truncate, crop or split")
    add(
        "--quadratic-length",
        type=int,
        metavar="N",
        help="for attention: a row of length n costs n + n * n / N",
    )
    add("--plot", metavar="FILE", help="draw the lengths, and padding against the number of shapes")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from datapipe.cli.plan_report import report_buckets, report_fixed_size
    from datapipe.dataset.records import open_records

    records = open_records(args.dataset, args.split)
    if records.schema.length_field is None:
        report_fixed_size(records, args)
    else:
        report_buckets(records.lengths, args)
