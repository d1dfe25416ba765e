"""Shows the shapes, batch sizes, steps and padding that fitted buckets give, beside the alternatives."""

import argparse
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from datapipe.cli.output import add_json_flag, print_json, print_table

if TYPE_CHECKING:
    import numpy as np

    from datapipe.cli.plan_costs import Cost, FitOptions
    from datapipe.dataset.records import Records

_TOKENS = 65536
# The multiples of rows (for each replica) and of positions that fill an accelerator's tiles.
_TILES = {"tpu": (8, 128), "gpu": (8, 8), None: (1, 8)}
# Unless the user gives a batch's size, it is lowered until an epoch has about this many steps.
_LEAST_STEPS = 16
_FIXED_SIZE_ROWS = 256
_NOTABLE_GAIN = 0.005
_NOTABLE_FILLER = 0.25
_NAMES = {
    "fitted": "fitted buckets",
    "topped_up": "with top_up=True",
    "one_shape": "one padded shape",
    "geometric": "geometric buckets",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DIR")
    add("--split", default="train", metavar="NAME")
    add("--max-shapes", type=int, default=8, metavar="N", help="default: 8")
    add(
        "--tokens-per-batch",
        type=int,
        metavar="N",
        help=f"of a global batch (default: {_TOKENS} for each replica, or less if the dataset is small)",
    )
    add(
        "--preset",
        choices=["tpu", "gpu"],
        help="multiples of 8 rows for each replica, and of 128 or 8 positions",
    )
    add("--replicas", type=int, default=1, metavar="N", help="batch sizes are multiples of this")
    add("--batch-multiple", type=int, metavar="N", help="instead of what --preset and --replicas give")
    add("--length-multiple", type=int, metavar="N", help="default: 8, or the preset's")
    add("--max-length", type=int, metavar="N")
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
    from datapipe.dataset.records import open_records

    records = open_records(args.dataset, args.split)
    if records.schema.length_field is None:
        _plan_fixed_size(records, args)
    else:
        _plan_buckets(records.lengths, args)


def _fit_options(lengths: "np.ndarray", args: argparse.Namespace) -> "FitOptions":
    from datapipe._core.checks import check_int
    from datapipe.cli.plan_costs import FitOptions

    rows, positions = _TILES[args.preset]
    rows *= check_int("--replicas", args.replicas)
    if args.batch_multiple is not None:
        rows = check_int("--batch-multiple", args.batch_multiple)
    if args.length_multiple is not None:
        positions = check_int("--length-multiple", args.length_multiple)
    tokens = args.tokens_per_batch
    if tokens is None:
        tokens = max(_TOKENS * args.replicas, _least_tokens(lengths, rows, positions, args))
    return FitOptions(
        max_shapes=args.max_shapes,
        tokens_per_batch=tokens,
        batch_multiple=rows,
        length_multiple=positions,
        max_length=args.max_length,
        too_long=args.too_long,
        quadratic_length=args.quadratic_length,
    )


def _least_tokens(lengths: "np.ndarray", rows: int, positions: int, args: argparse.Namespace) -> int:
    """What the smallest batch of the longest bucket costs."""
    from datapipe._core.checks import check_int
    from datapipe._core.ragged import round_up

    longest = round_up(max(min(int(lengths.max()), args.max_length or 2**31), 1), positions)
    if args.quadratic_length is None:
        return rows * longest
    quadratic = check_int("--quadratic-length", args.quadratic_length)
    return rows * longest + round_up(rows * longest * longest, quadratic) // quadratic


def _plan_buckets(lengths: "np.ndarray", args: argparse.Namespace) -> None:
    from datapipe.cli.plan_costs import alternatives, cost_of

    options = _fit_options(lengths, args)
    lowered_from = None
    if args.tokens_per_batch is None:
        least = _least_tokens(lengths, options.batch_multiple, options.length_multiple, args)
        tokens = _suitable_tokens(lengths, options, least)
        if tokens < options.tokens_per_batch:
            lowered_from, options = options.tokens_per_batch, replace(options, tokens_per_batch=tokens)
    costs = {name: cost_of(lengths, batching) for name, batching in alternatives(lengths, options).items()}
    if args.plot:
        from datapipe.cli.plan_plot import draw

        draw(args.plot, lengths, options, costs)
    top_up = costs["topped_up"].useful > costs["fitted"].useful + _NOTABLE_GAIN
    recommended = replace(options, top_up=top_up)
    if args.json:
        report = {"records": len(lengths), "fit": asdict(options), "recommended": asdict(recommended)}
        print_json(report | {name: asdict(cost) for name, cost in costs.items()})
        return
    _print_costs(costs)
    if lowered_from:
        print(
            f"\nThe dataset is small, so batches have {options.tokens_per_batch:,} positions: with "
            f"{lowered_from:,}, much of an epoch would be filler rows."
        )
    filler = costs["topped_up" if top_up else "fitted"].filler
    if filler > _NOTABLE_FILLER:
        print(
            f"\n{filler:.0%} of an epoch is filler rows, since these records fill few batches. Lower "
            "--tokens-per-batch, or --batch-multiple if the longest bucket then has no room."
        )
    given = {key: value for key, value in asdict(recommended).items() if value not in (None, False, "error")}
    arguments = ", ".join(f"{key}={value!r}" for key, value in given.items())
    print(f"\nbuckets = datapipe.Buckets.fit(records.lengths, {arguments})")


def _suitable_tokens(lengths: "np.ndarray", options: "FitOptions", least: int) -> int:
    """The default size of a batch, halved for as long as the records would leave much of an epoch empty."""
    from datapipe.cli.plan_costs import cost_of

    tokens = options.tokens_per_batch
    while tokens > least:
        buckets = replace(options, tokens_per_batch=tokens, top_up=True).fit(lengths)
        if cost_of(lengths, buckets).filler <= _NOTABLE_FILLER:
            break
        tokens = max(tokens // 2, least)
    return tokens


def _print_costs(costs: "dict[str, Cost]") -> None:
    print_table(
        ["length", "batch size", "rows", "steps", "padding"],
        ([s.length, s.batch_size, s.rows, s.steps, s.padding] for s in costs["fitted"].shapes),
    )
    print()
    packed = costs["packing"].shapes[0]
    names = _NAMES | {"packing": f"Packing({packed.length}, {packed.batch_size})"}
    print_table(
        ["", "shapes", "steps per epoch", "padding", "filler", "real positions"],
        (
            [names[name], len(cost.shapes), cost.steps_per_epoch, cost.padding, cost.filler, cost.useful]
            for name, cost in costs.items()
        ),
    )
    if costs["fitted"].loss:
        print(costs["fitted"].loss)


def _plan_fixed_size(records: "Records", args: argparse.Namespace) -> None:
    """Such records are never padded, cut or packed, so there is only a batch size to choose."""
    from datapipe.batching import Buckets
    from datapipe.cli.plan_costs import cost_of
    from datapipe.errors import UsageError

    if args.max_length is not None or args.too_long != "error":
        raise UsageError(
            f"The records of {args.dataset} are of fixed size, so none can be cut. Leave out --max-length and "
            "--too-long."
        )
    lengths = records.lengths
    length = int(lengths[0])  # of fixed-size DNA, or else 1
    options = _fit_options(lengths, args)
    multiple = options.batch_multiple
    rows = options.tokens_per_batch // length
    if args.tokens_per_batch is None:
        rows = min(rows, _FIXED_SIZE_ROWS * args.replicas, len(records) // _LEAST_STEPS)
    rows = max(rows // multiple, 1) * multiple
    options = replace(
        options, max_shapes=1, tokens_per_batch=rows * length, length_multiple=1, quadratic_length=None
    )
    cost = cost_of(lengths, Buckets([length], [rows]))
    if args.plot:
        from datapipe.cli.plan_plot import draw_fixed_size

        draw_fixed_size(args.plot, len(records), rows, multiple)
    if args.json:
        report = {"records": len(records), "fixed_size": True, "batch_size": rows, "fit": asdict(options)}
        print_json(report | dict.fromkeys(("fitted", "topped_up", "one_shape"), asdict(cost)))
        return
    print(f"The {len(records):,} records are of fixed size, so they need no buckets and have no padding.\n")
    shapes = [[field.name, _batch_shape(field.kind, field.shape, rows)] for field in records.schema]
    print_table(["field", "shape in a batch"], shapes)
    print()
    print_table(["batch size", "steps per epoch", "filler"], [[rows, cost.steps_per_epoch, cost.filler]])
    print(f"\nbatches = datapipe.numpy_batches(records, batching={rows})")


def _batch_shape(kind: str, shape: tuple[int | None, ...], rows: int) -> str:
    return f"[{rows}] of bytes" if kind == "text" else str([rows, *shape])
