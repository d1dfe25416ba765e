"""Shows the shapes, batch sizes, steps and padding that fitted buckets give, beside the alternatives."""

import argparse
from dataclasses import asdict, replace

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.ragged import round_up
from datapipe.batching import Buckets
from datapipe.cli.output import add_json_flag, print_json, print_table
from datapipe.cli.plan_costs import Cost, FitOptions, alternatives, cost_of
from datapipe.dataset.records import Records, as_records
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.planning.fit import NOTABLE_FILLER, USUAL_TOKENS, least_tokens, tokens_for_few_records

# The multiples of rows (for each replica) and of positions that fill an accelerator's tiles.
_TILES = {"tpu": (8, 128), "gpu": (8, 8), None: (1, 8)}
# A suggested batch of fixed-size records has at most these rows, and leaves an epoch at least these steps.
_MOST_ROWS_PER_REPLICA = 256
_LEAST_STEPS = 16
_NAMES = {
    "topped_up": "fitted buckets",
    "fitted": "with top_up=False",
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
        help="of a global batch (default: 65536 for each replica, or less if the dataset is small)",
    )
    add(
        "--preset",
        choices=["tpu", "gpu"],
        help="multiples of 8 rows for each replica, and of 128 or 8 positions",
    )
    add("--replicas", type=int, default=1, metavar="N", help="batch sizes are multiples of this")
    add("--batch-multiple", type=int, metavar="N", help="instead of what --preset and --replicas give")
    add("--length-multiple", type=int, metavar="N", help="default: 8, or the preset's")
    add("--max-length", type=int, metavar="N", help="longer records are treated as --too-long says")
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

    records = as_records(args.dataset, args.split)
    if records.schema.length_field is None:
        _report_fixed_size(records, args)
    else:
        _report_buckets(records.lengths, args)


def _report_buckets(lengths: np.ndarray, args: argparse.Namespace) -> None:
    asked = _fit_options(lengths, args)
    options = _lowered_for_few_records(lengths, asked) if args.tokens_per_batch is None else asked
    costs = {name: cost_of(lengths, batching) for name, batching in alternatives(lengths, options).items()}
    recommended, cost = replace(options, top_up=True), costs["topped_up"]
    if args.plot:
        from datapipe.cli.plots import draw_buckets

        draw_buckets(args.plot, lengths, options, cost, costs["packing"])
    if args.json:
        report = {"records": len(lengths), "fit": asdict(options), "recommended": asdict(recommended)}
        print_json(report | {name: asdict(cost) for name, cost in costs.items()})
        return
    _print_costs(cost, costs)
    if options != asked:
        print(
            f"\nThe dataset is small, so batches have {options.tokens_per_batch:,} positions: with "
            f"{asked.tokens_per_batch:,}, much of an epoch would be filler rows."
        )
    if cost.filler > NOTABLE_FILLER:
        can_lower = options.tokens_per_batch > _least_tokens(lengths, options)
        remedy = "a lower --tokens-per-batch" if can_lower else "fewer replicas or a lower --batch-multiple"
        print(f"\n{cost.filler:.0%} of an epoch is filler rows, since the records are few. Use {remedy}.")
    given = {key: value for key, value in asdict(options).items() if value not in (None, False, "error")}
    arguments = ", ".join(f"{key}={value!r}" for key, value in given.items())
    print(f"\nbuckets = datapipe.Buckets.fit(records.lengths, {arguments})")


def _report_fixed_size(records: Records, args: argparse.Namespace) -> None:
    """Records without a length field are never padded, cut or packed. There is only a batch size to choose."""
    lengths = records.lengths
    length = int(lengths[0])  # of fixed-size DNA, or else 1
    if (args.max_length or length) < length or args.too_long != "error":
        raise UsageError(
            f"The records of {args.dataset} have no variable-length array, so none can be cut. Leave out "
            "--max-length and --too-long."
        )
    options = _fit_options(lengths, args)
    multiple = options.batch_multiple
    multiples = max(options.tokens_per_batch // length // multiple, 1)
    if args.tokens_per_batch is None:
        most_rows = min(_MOST_ROWS_PER_REPLICA * args.replicas, len(records) // _LEAST_STEPS)
        multiples = _power_of_two_within(min(multiples, most_rows // multiple))
    rows = multiples * multiple
    cost = cost_of(lengths, Buckets([length], [rows]))
    if args.plot:
        from datapipe.cli.plots import draw_fixed_size

        draw_fixed_size(args.plot, len(records), rows, multiple)
    if args.json:
        print_json({"records": len(records), "batch_size": rows, "fitted": asdict(cost)})
        return
    print(
        f"The {len(records):,} records have arrays of fixed size only, so they need no buckets and no padding.\n"
    )
    print_table(["field", "in a batch"], [[field.name, _in_batch(field, rows)] for field in records.schema])
    print()
    print_table(["batch size", "steps per epoch", "filler"], [[rows, cost.steps_per_epoch, cost.filler]])
    if any(field.kind == "text" for field in records.schema):
        print(
            '\nText comes as bytes, unpadded. To batch its letters as ids, convert it with ",dna", ",protein" or '
            '",alphabet=LETTERS".'
        )
    print(f"\nbatches = datapipe.numpy_batches(records, batching={rows})")


def _fit_options(lengths: np.ndarray, args: argparse.Namespace) -> FitOptions:
    for name in (
        "max_shapes",
        "tokens_per_batch",
        "replicas",
        "batch_multiple",
        "length_multiple",
        "max_length",
        "quadratic_length",
    ):
        if getattr(args, name) is not None:
            check_int("--" + name.replace("_", "-"), getattr(args, name))
    rows, positions = _TILES[args.preset]
    options = FitOptions(
        max_shapes=args.max_shapes,
        tokens_per_batch=USUAL_TOKENS * args.replicas,
        batch_multiple=args.batch_multiple or rows * args.replicas,
        length_multiple=args.length_multiple or positions,
        max_length=args.max_length,
        too_long=args.too_long,
        quadratic_length=args.quadratic_length,
    )
    default_tokens = max(options.tokens_per_batch, _least_tokens(lengths, options))
    return replace(options, tokens_per_batch=args.tokens_per_batch or default_tokens)


def _least_tokens(lengths: np.ndarray, options: FitOptions) -> int:
    """What the smallest batch of the longest bucket costs."""
    longest = max(int(lengths.max()), 1)
    longest = round_up(min(longest, options.max_length or longest), options.length_multiple)
    return least_tokens(longest, options.batch_multiple, options.quadratic_length)


def _lowered_for_few_records(lengths: np.ndarray, options: FitOptions) -> FitOptions:
    def filler_at(tokens: int) -> float:
        return cost_of(lengths, replace(options, tokens_per_batch=tokens, top_up=True).fit(lengths)).filler

    tokens = tokens_for_few_records(options.tokens_per_batch, _least_tokens(lengths, options), filler_at)
    return replace(options, tokens_per_batch=tokens)


def _power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _print_costs(recommended: Cost, costs: dict[str, Cost]) -> None:
    print_table(
        ["length", "batch size", "rows", "steps", "padding"],
        ([s.length, s.batch_size, s.rows, s.steps, s.padding] for s in recommended.shapes),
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
    if recommended.loss:
        print(recommended.loss)


def _in_batch(field: Field, rows: int) -> str:
    if field.kind == "text":
        return f"bytes [{rows}]"
    # Readers give the middle of a field that is stored with margins.
    shape = list(field.shape)
    if field.margin:
        shape[0] = field.unit_shape[0] - 2 * field.margin // field.bin
    return f"{field.dtype} {[rows, *shape]}"
