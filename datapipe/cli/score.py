"""Writes a score for each record of a split, in the order of the source. A higher score is more typical."""

import argparse

from datapipe._core.notices import printable
from datapipe.cli.run_arguments import add_run_arguments, open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", required=True, help=".h5 or .npz, with score and record_id")
    add("--split", metavar="NAME", default="test", help="the split to score (default: test)")
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> None:
    trained = open_run(args.run, args)
    from datapipe.training.runs.outputs import ARRAY_FORMATS, check_output, write_results
    from datapipe.training.runs.trained import spec_of

    kind = check_output(args.output, ARRAY_FORMATS, spec_of(trained))
    scores = trained.score(args.split, path=args.dataset)
    write_results(args.output, kind, scores, spec_of(trained))
    count = len(scores["score"])
    print(
        printable(f"Wrote {count:,} scores by the {trained.model} at step {trained.step:,} to {args.output}.")
    )
