"""Draws samples from a training run: from its best checkpoint if it was validated, or else from its newest."""

import argparse

from datapipe._core.notices import printable
from datapipe.cli.run_arguments import add_run_arguments, open_run

_DEFAULT_COUNT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        help=".h5 or .npz (samples in the data's own units, labels, conditions, lengths), .fa or .png",
    )
    add("-n", "--count", metavar="N", type=int, help=f"how many (default: {_DEFAULT_COUNT})")
    add(
        "--like",
        metavar="SPLIT",
        help="one for each record of this split, with its label, condition and length",
    )
    add("--seed", metavar="N", type=int, default=0, help="of the noise (default: 0)")
    add("--label", metavar="CLASS", type=int, help="the class of all samples (default: each in turn)")
    add(
        "--condition",
        metavar="X",
        type=float,
        nargs="+",
        help="the condition of all samples, in its own units (default: those of training records)",
    )
    add("--length", metavar="N", type=int, help="of all sequences (default: like the training records)")
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> None:
    trained = open_run(args.run, args)
    from datapipe.training.runs.outputs import SAMPLE_FORMATS, check_output, write_results
    from datapipe.training.runs.trained import spec_of

    kind = check_output(args.output, SAMPLE_FORMATS, spec_of(trained))
    drawn = trained.sample(
        _DEFAULT_COUNT if args.count is None and args.like is None else args.count,
        seed=args.seed,
        label=args.label,
        length=args.length,
        condition=args.condition,
        like=args.like,
        path=args.dataset,
    )
    write_results(args.output, kind, drawn, spec_of(trained))
    count = len(drawn["samples"])
    print(
        printable(
            f"Wrote {count:,} samples of the {trained.model} at step {trained.step:,} to {args.output}."
        )
    )
