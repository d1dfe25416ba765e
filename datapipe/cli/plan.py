"""Shows the shapes, batch sizes, steps and padding that fitted buckets give, beside the alternatives."""

import argparse
from typing import Any

from datapipe.cli.output import add_json_flag, print_json, print_table

_TOKENS = 65536
_NAMES = {"fitted": "fitted buckets", "one_shape": "one padded shape", "geometric": "geometric buckets"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DIR")
    add("--split", default="train", metavar="NAME")
    add("--max-shapes", type=int, default=8, metavar="N", help="default: 8")
    add(
        "--tokens-per-batch",
        type=int,
        metavar="N",
        help=f"of a global batch (default: {_TOKENS} for each replica)",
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
    add("--plot", metavar="FILE", help="draw the lengths, and padding against the number of shapes")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from datapipe._core.checks import check_int
    from datapipe.dataset.records import open_records
    from datapipe.planning.costs import TILES, FitOptions, compare
    from datapipe.planning.long_records import round_up

    lengths = open_records(args.dataset, args.split).lengths
    rows, positions = TILES.get(args.preset, (1, 8))
    rows = (
        rows * check_int("--replicas", args.replicas) if args.batch_multiple is None else args.batch_multiple
    )
    positions = (
        positions if args.length_multiple is None else check_int("--length-multiple", args.length_multiple)
    )
    longest = round_up(min(int(lengths.max()), args.max_length or 2**31), positions)
    tokens = (
        max(_TOKENS * args.replicas, rows * longest)
        if args.tokens_per_batch is None
        else args.tokens_per_batch
    )
    options = FitOptions(args.max_shapes, tokens, rows, positions, args.max_length, args.too_long)
    costs = compare(lengths, options)
    if args.plot:
        from datapipe.cli.plan_plot import draw

        draw(args.plot, lengths, options, costs)
    if args.json:
        print_json({"records": len(lengths), "fit": vars(options), **costs})
        return
    print_costs(costs)
    arguments = ", ".join(
        f"{key}={value!r}" for key, value in vars(options).items() if value not in (None, "error")
    )
    print(f"\nbuckets = datapipe.Buckets.fit(records.lengths, {arguments})")


def print_costs(costs: dict[str, dict[str, Any]]) -> None:
    keys = ("length", "batch_size", "rows", "steps", "padding")
    print_table(
        ["length", "batch size", "rows", "steps", "padding"],
        ([shape[key] for key in keys] for shape in costs["fitted"]["shapes"]),
    )
    print()
    packed = costs["packing"]["shapes"][0]
    names = _NAMES | {"packing": f"Packing({packed['length']}, {packed['batch_size']})"}
    print_table(
        ["", "shapes", "steps per epoch", "padding", "filler", "real positions"],
        (
            [
                names[name],
                len(cost["shapes"]),
                *(cost[key] for key in ("steps_per_epoch", "padding", "filler", "useful")),
            ]
            for name, cost in costs.items()
        ),
    )
    if costs["fitted"]["loss"]:
        print(costs["fitted"]["loss"])
