"""Trains a GAN or a flow on one field of a dataset. Run the same command again to resume."""

import argparse
from typing import Any

from datapipe.training.builtin import model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = _by_model(model_options.DEFAULT_STEPS)
    add = parser.add_argument
    add(
        "model",
        choices=model_options.MODELS,
        help="acgan for images with classes, wgan for DNA, flow for either or for vectors",
    )
    add("dataset", metavar="DIR", help="a dataset that datapipe-gen wrote")
    add(
        "-o",
        "--output",
        metavar="RUN",
        required=True,
        help="the folder for checkpoints and TensorBoard files",
    )
    add("--field", metavar="NAME", required=True, help="the field to learn")
    add("--label", metavar="NAME", help="a field of classes to condition on; acgan needs one")
    add("--split", metavar="NAME", default="train", help="the split to learn from (default: train)")
    add("--steps", metavar="N", type=int, help=f"the step to stop at (default: {steps})")
    add("--overwrite", action="store_true", help="delete the run in RUN and start afresh")
    add(
        "--checkpoint-every",
        metavar="N",
        type=int,
        default=100,
        help="steps between checkpoints (default: 100)",
    )
    add(
        "--summary-every",
        metavar="N",
        type=int,
        default=250,
        help="steps between histograms and sample grids (default: 250)",
    )
    add("--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group(
        "devices", "Several workers are set up by the variable TF_CONFIG."
    ).add_argument
    add("--replicas", metavar="N", type=int, help="GPUs or, without any, logical CPUs (default: 1)")
    add("--tpu", metavar="NAME", help="a TPU's name or address; 'local' on a TPU VM")
    add("--central-variables", action="store_true", help="keep the variables on the CPU, not on each replica")
    add("--no-xla", action="store_true", help="do not compile the substeps")

    add = parser.add_argument_group(
        "model options", "They are stored with the run, and need not be repeated."
    ).add_argument
    for name, option in model_options.OPTIONS.items():
        forms: dict[Any, dict[str, Any]] = {
            int: {"type": int, "metavar": "N"},
            float: {"type": float, "metavar": "X"},
            bool: {"action": "store_true", "default": None},
            tuple: {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")},
        }
        text = option.help
        if option.kind is not bool and None not in option.defaults.values():
            text += f" (default: {_by_model(option.defaults)})"
        if len(option.defaults) < len(model_options.MODELS):
            text = f"{', '.join(option.defaults)}: {text}"
        add(model_options.flag(name), help=text, **forms.get(option.kind, {"choices": option.kind}))


def run(args: argparse.Namespace) -> None:
    options = model_options.check_options(
        args.model, {name: getattr(args, name) for name in model_options.OPTIONS}
    )
    from datapipe import training

    losses = training.train(
        args.model,
        args.dataset,
        args.output,
        field=args.field,
        label=args.label,
        split=args.split,
        steps=args.steps,
        strategy=training.make_strategy(
            args.replicas, tpu=args.tpu, central_variables=args.central_variables
        ),
        xla=not args.no_xla,
        overwrite=args.overwrite,
        checkpoint_every=args.checkpoint_every,
        summary_every=args.summary_every,
        progress=not args.quiet,
        **options,
    )
    steps = args.steps or model_options.DEFAULT_STEPS[args.model]
    if losses:
        print(f"Trained to step {steps:,}. Next: datapipe sample {args.output} -o samples.png")
    else:
        print(
            f"{args.output} has already reached step {steps:,}. Raise --steps to go on, or pass --overwrite."
        )


def _by_model(defaults: Any) -> str:
    if len(set(defaults.values())) == 1:
        return str(next(iter(defaults.values())))
    return ", ".join(f"{value} for {model}" for model, value in defaults.items())
