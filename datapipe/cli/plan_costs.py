"""What batching some records will cost, beside the alternatives."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from datapipe._core.ragged import round_up
from datapipe.batching import Buckets, Fitting, Packing, fields_to_fit, shapes_for
from datapipe.dataset.records import Records, record_set_of
from datapipe.planning.plan import Plan
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchSpec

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
    by: list[str] | None = None

    def search(self, records: Records) -> Fitting:
        return Fitting(
            records,
            self.max_shapes,
            self.batch_multiple,
            self.length_multiple,
            self.max_length,
            self.too_long,
            self.by,
            self.quadratic_length,
        )


@dataclass(frozen=True)
class ShapeCost:
    """One shape in an epoch.

    Attributes:
        length: that of the first planned field. `FieldCost.lengths` has those of all.
        rows: those that hold records.
        padding: the empty share of those rows, as the mean of the planned fields.
    """

    length: int
    batch_size: int
    rows: int
    steps: int
    padding: float


@dataclass(frozen=True)
class FieldCost:
    """One field in an epoch.

    Attributes:
        lengths: the positions that it has in a row of each shape.
        positions: of the rows that hold records.
        padding: the empty share of those positions.
        filler: the share of all positions that is in filler rows.
        useful: the share of all positions that holds data.
    """

    lengths: list[int]
    positions: int
    padding: float
    filler: float
    useful: float


@dataclass(frozen=True)
class Cost:
    """One batching in an epoch. Its shares are the means, and its positions the sum, of the planned fields' costs.

    Attributes:
        shapes: those that have any steps.
        fields: every variable-length array.
        loss: a sentence on what cutting leaves out, if anything.
    """

    shapes: list[ShapeCost]
    steps_per_epoch: int
    positions: int
    padding: float
    filler: float
    useful: float
    fields: dict[str, FieldCost]
    loss: str | None


def cost_of(records: Records, batching: Buckets | Packing) -> Cost:
    arrays = [field for field in records.schema.variable_fields if field.kind != "text"]
    spec = BatchSpec.of(records.schema, ReadOptions(batching, fields=[field.name for field in arrays]))
    pieces = spec.pieces_of(record_set_of(records))
    plan = Plan(pieces, spec.shapes)
    spec = spec.measured(record_set_of(records), pieces, plan.slots)
    buckets, rows = _buckets_and_rows(plan)
    steps, sizes = plan.quotas.batches, np.array(spec.shapes.batch_sizes)

    def real_positions(lengths: np.ndarray) -> np.ndarray:
        return np.bincount(buckets, lengths, len(rows))

    def cost_in(real: np.ndarray, widths: np.ndarray) -> FieldCost:
        padded, total = int(rows @ widths), int(steps * sizes @ widths)
        lengths, held = widths[steps > 0].tolist(), float(real.sum())
        return FieldCost(lengths, padded, 1 - held / padded, 1 - padded / total, held / total)

    fields = {}
    for field in arrays:
        lengths, widths = pieces.by_piece(records.lengths_of(field.name)), np.array(spec.widths[field.name])
        if spec.is_aligned(field):
            lengths = np.minimum(lengths, -(-pieces.lengths[spec.planned_place(field)] // field.bin))
        else:
            widths *= plan.slots or 1
        fields[field.name] = cost_in(real_positions(lengths), widths)

    real, widths = (
        np.array([real_positions(lengths) for lengths in pieces.lengths]),
        np.array(spec.shapes.lengths),
    )
    shapes = []
    for bucket in np.flatnonzero(steps).tolist():
        shapes.append(
            ShapeCost(
                length=int(widths[0, bucket]),
                batch_size=int(sizes[bucket]),
                rows=int(rows[bucket]),
                steps=int(steps[bucket]),
                padding=1 - fmean(real[:, bucket] / (rows[bucket] * widths[:, bucket])),
            )
        )
    planned = list(map(cost_in, real, widths))
    return Cost(
        positions=sum(cost.positions for cost in planned),
        padding=fmean(cost.padding for cost in planned),
        filler=fmean(cost.filler for cost in planned),
        useful=fmean(cost.useful for cost in planned),
        shapes=shapes,
        steps_per_epoch=plan.steps_per_epoch,
        fields=fields,
        loss=pieces.describe_loss(),
    )


def _buckets_and_rows(plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """The bucket of each piece, and for each bucket its rows that hold records."""
    buckets = plan.shapes.bucket_of(plan.pieces.lengths)
    if plan.shapes.top_up:
        # Which records move up is drawn anew in each epoch. These are the first epoch's.
        for bucket, table in plan.steps(0, np.arange(plan.steps_per_epoch)).tables.items():
            buckets[table[table >= 0]] = bucket
    if plan.packed_rows is not None:
        return buckets, np.array([plan.packed_rows])
    return buckets, np.bincount(buckets, minlength=len(plan.shapes.batch_sizes))


def alternatives(records: Records, options: FitOptions, fitting: Fitting) -> dict[str, Buckets | Packing]:
    """`fitting` is the search for these options. Packing is left out if a cropped field rules it out."""
    tokens = options.tokens_per_batch
    single = replace(options, max_shapes=1).search(records).buckets(tokens, top_up=False)
    found: dict[str, Buckets | Packing] = {
        "topped_up": fitting.buckets(tokens, top_up=True),
        "fitted": fitting.buckets(tokens, top_up=False),
        "one_shape": single,
        "geometric": _geometric(records, single, options),
    }
    planned = fields_to_fit(records.schema, options.by)
    if not any(field.crop and field.follows in planned for field in records.schema):
        found["packing"] = _packing(records, single, options)
    return found


def _geometric(records: Records, single: Buckets, options: FitOptions) -> Buckets:
    """By the first length. Any further field is padded to its longest."""
    shapes = shapes_for(records.schema, single)
    (first,), *further = shapes.lengths
    by_first = Buckets.geometric(
        first,
        options.tokens_per_batch,
        batch_multiple=options.batch_multiple,
        length_multiple=options.length_multiple,
    )
    sizes = by_first.batch_sizes
    for (length,) in further:
        most = options.tokens_per_batch // length // options.batch_multiple * options.batch_multiple
        sizes = [min(size, most) for size in sizes]
    lengths = [list(map(int, by_first.lengths)), *(length * len(sizes) for length in further)]
    limits = dict(zip(shapes.fields, shapes.limits))
    return Buckets(dict(zip(shapes.fields, lengths)), sizes, max_length=limits, too_long=single.too_long)


def _packing(records: Records, single: Buckets, options: FitOptions) -> Packing:
    shapes = shapes_for(records.schema, single)
    row = np.array(shapes.limits)
    if options.max_length is None:
        # Only a row that holds several records packs well when they are all of nearly one length. Several fields
        # fill up together if their lengths are in the ratio of their means.
        lengths = [np.maximum(records.lengths_of(name), 1) for name in shapes.fields]
        means = np.array([values.mean() for values in lengths])
        roomy = np.maximum(row, _PACKED_RECORDS * np.median(lengths, axis=1))
        roomy = np.rint((roomy / means).max() * means).astype(np.int64)
        roomy = np.minimum(roomy, options.tokens_per_batch // options.batch_multiple)
        row = np.maximum(row, roomy // options.length_multiple * options.length_multiple)
        row = round_up(row, np.array(shapes.alignments))
    multiples = max(options.tokens_per_batch // int(row.max()) // options.batch_multiple, 1)
    is_plain = shapes.fields == (records.schema.length_field,)
    length = int(row[0]) if is_plain else dict(zip(shapes.fields, row.tolist()))
    return Packing(length, multiples * options.batch_multiple, too_long=options.too_long)
