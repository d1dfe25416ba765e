"""Trains a GAN or a flow on one field of a dataset. Run the same command again to resume."""

import argparse
from collections.abc import Mapping
from typing import Any

from datapipe._core.notices import printable, shell_command
from datapipe.cli.output import print_json, print_table
from datapipe.errors import DataError, UsageError
from datapipe.training.runs import model_options

_GIB = 1 << 30
_FLAG_FORMS: dict[Any, dict[str, Any]] = {
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    bool: {"action": "store_true", "default": None},
    tuple: {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")},
    dict: {"action": "append", "metavar": "NAME=HOW"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        choices=model_options.MODELS,
        help="acgan for images with a label or a condition; wgan or flow for vectors, images, signals or DNA",
    )
    add("dataset", metavar="DIR", help="a dataset that datapipe-gen wrote")
    add("-o", "--output", metavar="RUN", help="the folder for checkpoints and TensorBoard files")
    add("--field", metavar="NAME", required=True, help="the field to learn")
    add("--label", metavar="NAME", help="a field of classes to condition on")
    add("--condition", metavar="NAME", help="a field of real numbers to condition on, such as an energy")
    add("--split", metavar="NAME", default="train", help="the split to learn from (default: train)")
    add("--validate", metavar="SPLIT", help="measure this split at each checkpoint, and keep the best")
    add("--patience", metavar="N", type=int, help="stop after this many validations without a better one")
    add("--steps", metavar="N", type=int, help="the step to stop at (default: from the model and the data)")
    add("--overwrite", action="store_true", help="delete the run in RUN and start afresh")
    add("--checkpoint-every", metavar="N", type=int, default=100, help="steps between them (default: 100)")
    add(
        "--summary-every",
        metavar="N",
        type=int,
        default=250,
        help="steps between sample grids (default: 250)",
    )
    add("--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("devices", "The variable TF_CONFIG sets up several workers.").add_argument
    add("--replicas", metavar="N", type=int, help="GPUs or, without any, logical CPUs (default: 1)")
    add("--tpu", metavar="NAME", help="a TPU's name or address; 'local' on a TPU VM")
    add("--central-variables", action="store_true", help="keep the variables on the CPU, not on each replica")
    add("--no-xla", action="store_true", help="do not compile the substeps")
    add(
        "--dry-run",
        metavar="CHIP",
        help="train nothing, but compile each bucket's step for v4, v5e, v5p or v6e, and say whether it fits",
    )
    add("--json", action="store_true", help="print the report of --dry-run as JSON")

    group = parser.add_argument_group(
        "model options",
        "They are stored with the run, and need not be repeated. The data changes some defaults.",
    )
    for name, option in model_options.OPTIONS.items():
        form = _FLAG_FORMS.get(option.kind, {"choices": option.kind})
        group.add_argument(model_options.flag(name), help=_help_of(option), **form)


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in model_options.OPTIONS}
    keywords = model_options.check_options(args.model, given)
    keywords |= {"field": args.field, "label": args.label, "condition": args.condition, "split": args.split}
    if args.dry_run is not None:
        _dry_run(args, keywords)
    elif args.json:
        raise UsageError("--json is for the report of --dry-run. Leave it out.")
    elif args.output is None:
        raise UsageError("Name a folder for the run with -o.")
    else:
        _train(args, keywords)


def _train(args: argparse.Namespace, keywords: Mapping[str, Any]) -> None:
    from datapipe import training

    strategy = training.make_strategy(args.replicas, tpu=args.tpu, central_variables=args.central_variables)
    losses = training.train(
        args.model,
        args.dataset,
        args.output,
        validate=args.validate,
        patience=args.patience,
        steps=args.steps,
        strategy=strategy,
        xla=not args.no_xla,
        overwrite=args.overwrite,
        checkpoint_every=args.checkpoint_every,
        summary_every=args.summary_every,
        progress=not args.quiet,
        **keywords,
    )
    from datapipe.storage import locate
    from datapipe.training.checkpoints import Checkpoints
    from datapipe.training.devices import describe_devices, is_chief

    if not is_chief(strategy):
        return
    step, best = Checkpoints(locate(args.output)).steps()[-1], Checkpoints.best(locate(args.output)).steps()
    if losses:
        print(f"Trained to step {step:,} on {describe_devices(strategy)}.")
    else:
        limits = "--steps" if args.patience is None else "--steps or --patience"
        print(
            printable(
                f"{args.output} has already reached step {step:,}. Raise {limits}, or pass --overwrite."
            )
        )
    if best:
        print(f"Step {best[-1]:,} validated best, and is the one that the other commands use.")
    print("Next:", shell_command(["datapipe", "sample", args.output, "-o", "samples.png"]))


def _dry_run(args: argparse.Namespace, keywords: Mapping[str, Any]) -> None:
    from datapipe import training

    replicas = 1 if args.replicas is None else args.replicas
    report = training.dry_run(args.model, args.dataset, tpu=args.dry_run, replicas=replicas, **keywords)
    if args.json:
        print_json(report)
        return
    rows = [
        (
            " x ".join(map(str, program["shape"])),
            f"{program['memory_bytes'] / _GIB:.2f} of {program['chip_memory_bytes'] / _GIB:.2f} GiB",
            "yes" if program["fits"] else "no",
            f"{program['compile_seconds']:.1f} s",
        )
        for program in report["programs"]
    ]
    print_table(["batch of a chip", "memory", "fits", "compile time"], rows)
    if not report["fits"]:
        raise DataError(f"Not every program fits a {args.dry_run}. {report['advice']}")
    print(f"Every program fits a {args.dry_run}.")


def _help_of(option: model_options.Option) -> str:
    text, defaults = option.help, option.defaults
    if option.kind is not bool and None not in defaults.values():
        if len(set(defaults.values())) == 1:
            text += f" (default: {next(iter(defaults.values()))})"
        else:
            text += f" (default: {', '.join(f'{value} for {model}' for model, value in defaults.items())})"
    if len(defaults) < len(model_options.MODELS):
        text = f"{', '.join(defaults)}: {text}"
    return text
