"""Draws samples from the newest checkpoint of a training run."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder that datapipe train wrote")
    add("-n", "--count", metavar="N", type=int, default=100, help="how many (default: 100)")
    add(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        help=".npz (samples in the data's own units, labels, lengths), .fa or .png",
    )
    add("--seed", metavar="N", type=int, default=0, help="of the noise (default: 0)")
    add("--label", metavar="CLASS", type=int, help="the class of all samples (default: each in turn)")
    add("--length", metavar="N", type=int, help="of all DNA samples (default: like the training records)")
    add("--no-average", action="store_true", help="use the last step's weights, not their average")


def run(args: argparse.Namespace) -> None:
    from datapipe import training
    from datapipe.training.builtin.runs.sample_files import format_of, write_samples

    format_of(args.output)
    trained = training.load_run(args.run, averaged=not args.no_average)
    write_samples(trained, args.output, args.count, args.seed, args.label, args.length)
    print(f"Wrote {args.count:,} samples of the {trained.model} at step {trained.step:,} to {args.output}.")
