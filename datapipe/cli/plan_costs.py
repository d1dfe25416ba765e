"""What batching a list of lengths will cost, beside the alternatives."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from datapipe.batching import Buckets, Packing, shapes_of
from datapipe.planning.pieces import Pieces
from datapipe.planning.plan import Plan

_PACKED_RECORDS = 8  # about how many records of the median length a suggested row holds


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `Buckets.fit`."""

    max_shapes: int
    tokens_per_batch: int
    batch_multiple: int
    length_multiple: int
    max_length: int | None
    too_long: str
    top_up: bool = False
    quadratic_length: int | None = None

    def fit(self, lengths: np.ndarray) -> Buckets:
        return Buckets.fit(lengths, **asdict(self))


@dataclass(frozen=True)
class ShapeCost:
    """One shape in an epoch. `padding` is the empty share of its `rows`, which are those that hold records."""

    length: int
    batch_size: int
    rows: int
    steps: int
    padding: float


@dataclass(frozen=True)
class Cost:
    """One batching in an epoch.

    Attributes:
        shapes: those that have any steps.
        positions: of the rows that hold records.
        padding: the empty share of those positions.
        filler: the share of all positions that is in filler rows.
        useful: the share of all positions that holds data.
        loss: a sentence on what cutting leaves out, if anything.
    """

    shapes: list[ShapeCost]
    steps_per_epoch: int
    positions: int
    padding: float
    filler: float
    useful: float
    loss: str | None


def cost_of(lengths: np.ndarray, batching: Buckets | Packing) -> Cost:
    shapes = shapes_of(batching)
    pieces = Pieces(lengths, shapes.limit, shapes.too_long)
    plan = Plan(pieces, shapes)
    rows, real = _rows_and_positions(plan)
    used = []
    for bucket, steps in enumerate(plan.quotas.batches.tolist()):
        if steps:
            length = shapes.lengths[bucket]
            padding = 1 - real[bucket] / (rows[bucket] * length)
            used.append(ShapeCost(length, shapes.batch_sizes[bucket], rows[bucket], steps, padding))
    padded = sum(shape.rows * shape.length for shape in used)
    total = sum(shape.steps * shape.batch_size * shape.length for shape in used)
    return Cost(
        shapes=used,
        steps_per_epoch=plan.steps_per_epoch,
        positions=padded,
        padding=1 - sum(real) / padded,
        filler=1 - padded / total,
        useful=sum(real) / total,
        loss=pieces.describe_loss(),
    )


def _rows_and_positions(plan: Plan) -> tuple[list[int], list[int]]:
    """For each bucket, its rows that hold records, and the positions of those records."""
    lengths = plan.pieces.lengths
    if not plan.shapes.top_up:
        buckets = plan.shapes.bucket_of(lengths)
        return plan.rows.tolist(), np.bincount(buckets, lengths, len(plan.rows)).astype(np.int64).tolist()
    # Which records move up is drawn anew in each epoch. These are the first epoch's.
    tables = plan.steps(0, np.arange(plan.steps_per_epoch)).tables
    rows, real = [0] * len(plan.rows), [0] * len(plan.rows)
    for bucket, table in tables.items():
        members = table[table >= 0]
        rows[bucket] = len(members)
        real[bucket] = int(lengths[members].sum(dtype=np.int64))
    return rows, real


def alternatives(lengths: np.ndarray, options: FitOptions) -> dict[str, Buckets | Packing]:
    fitted = options.fit(lengths)
    single = replace(options, max_shapes=1).fit(lengths)
    geometric = Buckets.geometric(
        fitted.lengths[-1],
        options.tokens_per_batch,
        batch_multiple=options.batch_multiple,
        length_multiple=options.length_multiple,
    )
    row = min(single.lengths[0], options.max_length or single.lengths[0])
    if options.max_length is None:
        # Only a row that holds several records packs well when they are all of nearly one length.
        roomy = min(
            _PACKED_RECORDS * int(np.median(lengths)), options.tokens_per_batch // options.batch_multiple
        )
        row = max(row, roomy // options.length_multiple * options.length_multiple)
    rows = options.tokens_per_batch // row // options.batch_multiple * options.batch_multiple
    return {
        "topped_up": replace(options, top_up=True).fit(lengths),
        "fitted": fitted,
        "one_shape": single,
        "geometric": replace(geometric, max_length=fitted.max_length, too_long=fitted.too_long),
        "packing": Packing(row, rows, too_long=options.too_long),
    }
