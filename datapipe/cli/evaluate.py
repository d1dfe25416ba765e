"""Measures a training run on a split.

classifier_auc is 0.5 if an independent classifier cannot tell samples from real records, and 1 if it always can.
gaussian_mixture_auc is the same for a simple baseline. A flow also reports bits per dimension, or per base.
"""

import argparse
import json
import os
import runpy
from collections.abc import Callable, Mapping
from typing import Any

from datapipe._core.checks import did_you_mean
from datapipe._core.notices import printable
from datapipe.cli.output import print_table
from datapipe.cli.run_arguments import add_run_arguments, open_run
from datapipe.errors import UsageError

_WORST_COLUMNS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--split", metavar="NAME", default="test", help="the split to measure on (default: test)")
    add("--plot", metavar="FILE", help="draw real against generated records in this .png, .svg or .pdf")
    add(
        "--derived",
        metavar="FILE.py:FUNCTION",
        help="compare quantities such as a mass: it gets an array of records, and returns a dict of arrays",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> None:
    derived = None if args.derived is None else _function_named(args.derived)
    report = open_run(args.run, args).evaluate(args.split, path=args.dataset, plot=args.plot, derived=derived)
    if args.json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _function_named(words: str) -> Callable[[Any], Any]:
    file, _, name = words.rpartition(":")
    if not os.path.isfile(file):
        raise UsageError(
            f"--derived {words} names no file. Give a file and a function in it, as in physics.py:mass."
        )
    functions = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    if name not in functions:
        raise UsageError(
            f"{file} has no function {name}.{did_you_mean(name, functions)} Name one that it defines."
        )
    return functions[name]


def _print_report(report: dict[str, Any]) -> None:
    distances, derived = report.pop("column_distances", {}), report.pop("derived", {})
    auc, baseline = report["classifier_auc"], report.get("gaussian_mixture_auc")
    if len(distances) > 1:
        worst = list(distances.items())[:_WORST_COLUMNS]
        report["worst columns"] = ", ".join(f"{name} {distance:.3f}" for name, distance in worst)
    width = max(map(len, report)) + 2
    for name, value in report.items():
        if value is None:
            value = "too few records" if auc is None else "too few training records, or they are gone"
        print(printable(f"{name:{width}}{f'{value:.4f}' if isinstance(value, float) else value}"))
    if derived:
        print()
        rows = [_derived_row(name, summary) for name, summary in derived.items()]
        print_table(["real / generated", "median", "interquartile range", "not finite", "distance"], rows)
    if baseline is not None and baseline < auc:
        print(f"\nA Gaussian mixture is harder to tell from these records than the {report['model']} is.")


def _derived_row(name: str, summary: Mapping[str, Any]) -> list[str]:
    def both(key: str, form: str) -> str:
        values = (summary[side][key] for side in ("real", "generated"))
        return " / ".join("none" if value is None else format(value, form) for value in values)

    figures = [both("median", ".4g"), both("interquartile_range", ".4g"), both("not_finite", ",")]
    return [printable(name), *figures, f"{summary['distance']:.3f}"]
