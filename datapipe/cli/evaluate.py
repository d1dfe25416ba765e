"""Scores a training run on every record of a split. A flow reports bits per dimension, or per base."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder that datapipe train wrote")
    add("--split", metavar="NAME", default="test", help="the split to score (default: test)")
    add("--dataset", metavar="DIR", help="where the split is (default: the dataset that was trained on)")
    add("--no-average", action="store_true", help="use the last step's weights, not their average")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from datapipe import training

    report = training.load_run(args.run, averaged=not args.no_average).evaluate(args.split, path=args.dataset)
    if args.json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        print(f"{name:21}{value:.4f}" if isinstance(value, float) else f"{name:21}{value}")
