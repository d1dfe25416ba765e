"""Shows the shapes, batch sizes, steps and padding that fitted buckets give, beside the alternatives."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, replace

from datapipe._core.checks import check_int
from datapipe.batching import Buckets, Packing, fields_to_fit
from datapipe.cli.output import add_json_flag, print_json, print_table
from datapipe.cli.plan_costs import Cost, FitOptions, alternatives, cost_of
from datapipe.dataset.records import Records, as_records
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.planning.fit import NOTABLE_FILLER, USUAL_TOKENS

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
    add(
        "--by",
        action="append",
        metavar="FIELD",
        help="a field whose length the buckets fix; repeat it for several (default: all that have their own length)",
    )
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
    if records.schema.length_field is None and not args.by:
        _report_fixed_size(records, args)
    else:
        _report_buckets(records, args)


def _report_buckets(records: Records, args: argparse.Namespace) -> None:
    options = _fit_options(args)
    fitting, usual_tokens = options.search(records), options.tokens_per_batch
    if args.tokens_per_batch is None:
        options = replace(options, tokens_per_batch=fitting.fitter.tokens_within(usual_tokens, top_up=True))
    batchings = alternatives(records, options, fitting)
    costs = {name: cost_of(records, batching) for name, batching in batchings.items()}
    recommended, cost = replace(options, top_up=True), costs["topped_up"]
    if args.plot:
        from datapipe.cli.plan_plots import draw_buckets

        draw_buckets(args.plot, records, options, batchings["topped_up"], costs.get("packing"))
    if args.json:
        report = {"records": len(records), "fit": asdict(options), "recommended": asdict(recommended)}
        print_json(report | {name: asdict(cost) for name, cost in costs.items()})
        return
    _print_costs(costs, fields_to_fit(records.schema, args.by), batchings.get("packing"))
    if options.tokens_per_batch < usual_tokens:
        print(
            f"\nThe dataset is small, so batches have {options.tokens_per_batch:,} positions: with "
            f"{usual_tokens:,}, the buckets would have too few batches."
        )
    if cost.filler > NOTABLE_FILLER:
        can_lower = options.tokens_per_batch > fitting.fitter.least_tokens
        remedy = "a lower --tokens-per-batch" if can_lower else "fewer replicas or a lower --batch-multiple"
        print(f"\n{cost.filler:.0%} of an epoch is filler rows, since the records are few. Use {remedy}.")
    given = {key: value for key, value in asdict(options).items() if value not in (None, False, "error")}
    arguments = ", ".join(f"{key}={value!r}" for key, value in given.items())
    print(f"\nbuckets = datapipe.Buckets.fit(records, {arguments})")


def _report_fixed_size(records: Records, args: argparse.Namespace) -> None:
    """Records without a length field are never padded, cut or packed. There is only a batch size to choose."""
    length = int(records.lengths[0])  # of fixed-size DNA, or else 1
    if (args.max_length or length) < length or args.too_long != "error":
        raise UsageError(
            f"The records of {args.dataset} have no variable-length array, so none can be cut. Leave out "
            "--max-length and --too-long."
        )
    options = _fit_options(args)
    multiple = options.batch_multiple
    multiples = max(options.tokens_per_batch // length // multiple, 1)
    if args.tokens_per_batch is None:
        most_rows = min(_MOST_ROWS_PER_REPLICA * args.replicas, len(records) // _LEAST_STEPS)
        multiples = _power_of_two_within(min(multiples, most_rows // multiple))
    rows = multiples * multiple
    cost = cost_of(records, Buckets([length], [rows]))
    if args.plot:
        from datapipe.cli.plan_plots import draw_fixed_size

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


def _fit_options(args: argparse.Namespace) -> FitOptions:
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
    return FitOptions(
        max_shapes=args.max_shapes,
        tokens_per_batch=args.tokens_per_batch or USUAL_TOKENS * args.replicas,
        batch_multiple=args.batch_multiple or rows * args.replicas,
        length_multiple=args.length_multiple or positions,
        max_length=args.max_length,
        too_long=args.too_long,
        quadratic_length=args.quadratic_length,
        by=args.by,
    )


def _power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _print_costs(costs: dict[str, Cost], planned: Sequence[str], packing: Buckets | Packing | None) -> None:
    recommended = costs["topped_up"]
    lengths = zip(*(recommended.fields[name].lengths for name in planned))
    print_table(
        [*(planned if len(planned) > 1 else ["length"]), "batch size", "rows", "steps", "padding"],
        (
            [*of_shape, s.batch_size, s.rows, s.steps, s.padding]
            for of_shape, s in zip(lengths, recommended.shapes)
        ),
    )
    print()
    names = dict(_NAMES)
    if isinstance(packing, Packing):
        names["packing"] = f"Packing({packing.length}, {packing.batch_size})"
    print_table(
        ["", "shapes", "steps per epoch", "padding", "filler", "real positions"],
        (
            [names[name], len(cost.shapes), cost.steps_per_epoch, cost.padding, cost.filler, cost.useful]
            for name, cost in costs.items()
        ),
    )
    if len(recommended.fields) > 1:
        print()
        print_table(
            ["real positions of", *(_NAMES.get(name, name) for name in costs)],
            (
                [field, *(cost.fields[field].useful for cost in costs.values())]
                for field in recommended.fields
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
