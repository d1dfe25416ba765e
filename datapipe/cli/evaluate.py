"""Measures a training run on a split.

classifier_auc is 0.5 if an independent classifier cannot tell samples from real records, and 1 if it always can.
A flow also reports bits per dimension, or per base.
"""

import argparse
import json

from datapipe.cli.run_arguments import add_run_arguments, open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--split", metavar="NAME", default="test", help="the split to measure on (default: test)")
    add("--plot", metavar="FILE", help="draw real against generated records in this .png, .svg or .pdf")
    add("--json", action="store_true", help="print one JSON object")
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> None:
    report = open_run(args.run, args).evaluate(args.split, path=args.dataset, plot=args.plot)
    if args.json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        if isinstance(value, float):
            print(f"{name:21}{value:.4f}")
        else:
            print(f"{name:21}{'too few records' if value is None else value}")
