"""How records of different lengths share static shapes: in buckets, or packed into rows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from datapipe._core.checks import check_int
from datapipe._core.ragged import round_up
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import UsageError
from datapipe.format.schema import Schema
from datapipe.planning.fit import USUAL_TOKENS, Fitter, batch_sizes_within
from datapipe.planning.pieces import Pieces, check_mode
from datapipe.planning.shapes import Shapes

__all__ = ["Buckets", "Packing", "bucket_boundaries"]

_NO_LIMIT = 2**62


def bucket_boundaries(max_length: int, min_length: int = 8, step: float = 1.1) -> list[int]:
    """Tensor2Tensor's geometric boundaries. `Buckets.geometric` makes buckets of them.

    Args:
        max_length: all boundaries are below this.
        min_length: the first boundary.
        step: each boundary is this many times the one before, rounded down, and at least one more.

    Example:
        bucket_boundaries(100, min_length=16, step=2)  # [16, 32, 64]
    """
    check_int("max_length", max_length)
    if not step > 1:
        raise UsageError(f"step must be above 1, not {step!r}.")
    boundaries = []
    length = check_int("min_length", min_length)
    while length < max_length:
        boundaries.append(length)
        length = max(length + 1, int(length * step))
    return boundaries


@dataclass(frozen=True)
class Buckets:
    """A few static shapes. A record is padded to the first bucket that holds it.

    `Buckets.fit` chooses the shapes for you.

    Args:
        lengths: the padded length of the length field in each bucket, rising and inclusive. For several fields, a
            dict with such a list for each. They need not rise then, but cheaper buckets must come first.
        batch_sizes: the rows in a global batch of each bucket.
        max_length: the longest record allowed, by default the greatest of `lengths`. It holds for every field,
            unless it is a dict by field.
        too_long: what happens to a longer one: "error", "drop", "truncate" (keep its start), "crop" (another
            seeded window each epoch) or "split" (one row for each window of `max_length`). The last two need
            buckets of one field.
        top_up: whether shorter records fill each bucket's last batch, in place of filler rows. That saves steps
            when buckets have few batches each.

    Example:
        buckets = datapipe.Buckets(lengths=[512, 4096], batch_sizes=[128, 16], too_long="crop")
        pairs = datapipe.Buckets({"audio": [400, 400, 1600], "text": [48, 96, 256]}, [32, 32, 8])
    """

    lengths: Sequence[int] | Mapping[str, Sequence[int]]
    batch_sizes: Sequence[int]
    _: KW_ONLY
    max_length: int | Mapping[str, int] | None = None
    too_long: str = "error"
    top_up: bool = False

    _asked_limits = None  # no field: it only lets an error say why records would be cut below them

    def __post_init__(self) -> None:
        fields, by_field = _by_field("lengths", self.lengths)
        if not all(isinstance(values, Iterable) for values in (*by_field, self.batch_sizes)):
            raise UsageError(
                "Buckets takes a list of lengths and a list of batch sizes, as in Buckets([512], [8])."
            )
        lengths = [[check_int("Each bucket length", length) for length in values] for values in by_field]
        sizes = [check_int("Each batch size", size) for size in self.batch_sizes]
        for values in lengths:
            if not values or len(values) != len(sizes):
                raise UsageError(f"Give one batch size for each length: there are {len(sizes)} for {values}.")
        for earlier, later in combinations(zip(*lengths), 2):
            if all(one >= other for one, other in zip(earlier, later)):
                raise UsageError(
                    f"Bucket lengths must rise, and {_named(fields, earlier)} comes before {_named(fields, later)}, "
                    "which would stay empty. Sort them and drop repeats."
                )
        longest = [max(values) for values in lengths]
        limits = _limits(self.max_length, fields, longest)
        is_for_all = len(fields) > 1 and not isinstance(self.max_length, Mapping)
        if max(limits) > max(longest) if is_for_all else any(map(int.__gt__, limits, longest)):
            raise UsageError(
                f"max_length={self.max_length} is above the last bucket, {_named(fields, longest)}. Add a bucket."
            )
        _check_mode(self.too_long, fields)
        object.__setattr__(self, "lengths", _named(fields, lengths))
        object.__setattr__(self, "batch_sizes", sizes)
        object.__setattr__(self, "max_length", _named(fields, list(map(min, limits, longest))))
        object.__setattr__(self, "top_up", bool(self.top_up))

    def __hash__(self) -> int:
        return hash(tuple(self.batch_sizes))

    @classmethod
    def fit(
        cls,
        lengths: Records | ArrayLike,
        max_shapes: int = 8,
        tokens_per_batch: int | None = None,
        batch_multiple: int = 1,
        length_multiple: int = 8,
        max_length: int | Mapping[str, int] | None = None,
        too_long: str = "error",
        *,
        by: str | Sequence[str] | None = None,
        top_up: bool = True,
        quadratic_length: int | None = None,
    ) -> "Buckets":
        """The buckets that pad these records to the fewest positions.

        With several lengths, each bucket fixes them all, and each field's positions count relative to its real ones.

        Args:
            lengths: records from `open_records`, or a view, whose weights count. Open all the splits that are to
                share the buckets. An array stands for the lengths of the length field.
            max_shapes: the most buckets. Each costs one XLA compilation.
            tokens_per_batch: the most positions that a field has in a global batch. It sets each bucket's batch
                size. By default 65,536, or less if the records are too few to fill several batches of each bucket.
            batch_multiple: batch sizes are multiples of this, such as the number of replicas.
            length_multiple: bucket lengths are multiples of this.
            max_length: records above this are treated as `too_long` says. It holds for every field, unless it is a
                dict by field. It does not add a bucket: if all records are shorter, the buckets fit those, and
                longer records of another split are refused.
            too_long: "error", "drop", "truncate", "crop" or "split"; see `Buckets`.
            by: the fields whose lengths the buckets fix. By default every variable-length array that follows no
                other.
            top_up: fill each bucket's last batch with shorter records. The boundaries then move to where whole
                batches have fewer positions. Without it, those of one length are exactly the ones that pad least.
            quadratic_length: for attention. A row of length `n` counts as `n + n * n / quadratic_length`
                positions, in the fit and against `tokens_per_batch`. Give the length at which attention costs as
                much as the rest of the model.

        Example:
            records = datapipe.open_records("reads")
            buckets = datapipe.Buckets.fit(records, max_shapes=4)
        """
        fitting = Fitting(
            lengths, max_shapes, batch_multiple, length_multiple, max_length, too_long, by, quadratic_length
        )
        if tokens_per_batch is None:
            tokens_per_batch = fitting.fitter.tokens_within(USUAL_TOKENS, top_up)
        return fitting.buckets(tokens_per_batch, top_up)

    @classmethod
    def geometric(
        cls,
        max_length: int,
        tokens_per_batch: int = 65536,
        *,
        min_length: int = 8,
        step: float = 1.1,
        batch_multiple: int = 1,
        length_multiple: int = 8,
        too_long: str = "error",
    ) -> "Buckets":
        """Buckets at `bucket_boundaries` and at `max_length`, for records whose lengths are not known.

        Args:
            max_length: the length of the last bucket.
            tokens_per_batch: the most positions in a global batch. It sets each bucket's batch size.
            min_length: the length of the first bucket.
            step: about the ratio of each length to the one before. A larger one gives fewer shapes.
            batch_multiple: batch sizes are multiples of this, such as the number of replicas.
            length_multiple: the lengths below `max_length` are rounded up to multiples of this.
            too_long: what happens to a record above `max_length`; see `Buckets`.

        Example:
            buckets = datapipe.Buckets.geometric(8192, step=1.5)
        """
        check_int("length_multiple", length_multiple)
        boundaries = bucket_boundaries(max_length, min_length, step)
        rounded = {round_up(boundary, length_multiple) for boundary in boundaries}
        lengths = [*sorted(length for length in rounded if length < max_length), max_length]
        sizes = batch_sizes_within(tokens_per_batch, np.array(lengths), batch_multiple)
        return cls(lengths, sizes.tolist(), too_long=too_long)


class Fitting:
    """The search of `Buckets.fit`, whose arguments it takes. It then gives buckets for batches of any size."""

    def __init__(
        self,
        source: Records | ArrayLike,
        max_shapes: int,
        batch_multiple: int,
        length_multiple: int,
        max_length: int | Mapping[str, int] | None,
        too_long: str,
        by: str | Sequence[str] | None,
        quadratic_length: int | None,
    ) -> None:
        check_int("max_shapes", max_shapes)
        check_int("batch_multiple", batch_multiple)
        check_int("length_multiple", length_multiple)
        check_mode(too_long)
        if quadratic_length is not None:
            quadratic_length = check_int("quadratic_length, unless it is None,", quadratic_length)
        if max_length is None and too_long != "error":
            raise UsageError(f"too_long={too_long!r} needs a max_length to cut at.")
        self._too_long = too_long
        self._fields: tuple[str, ...] = ()  # buckets of the length field alone name no field
        fields: tuple[str, ...] = ()
        times = None
        name_of: Callable[[int], str] = str
        if isinstance(source, Records):
            records = record_set_of(source)
            if records.weights is not None:
                times = records.weights.times
                records, times = records.take(np.flatnonzero(times)), times[times > 0]
            fields, name_of = fields_to_fit(records.schema, by), records.name_of
            lengths = planned_lengths(records, fields)
            if fields != (records.schema.length_field,):
                self._fields = fields
        else:
            lengths = _checked_lengths(source, by)[None]
        self._limits = _limits(max_length, fields, [_NO_LIMIT] * len(lengths))
        pieces = Pieces(lengths, _one_shape(fields, self._limits, too_long), name_of)
        times = None if times is None else pieces.by_piece(times)
        self.fitter = Fitter(
            pieces.lengths, times, max_shapes, length_multiple, quadratic_length, batch_multiple
        )

    def buckets(self, tokens_per_batch: int, top_up: bool) -> Buckets:
        fit = self.fitter.fit(tokens_per_batch, top_up)
        buckets = Buckets(
            lengths=_named(self._fields, fit.lengths.tolist()),
            batch_sizes=fit.batch_sizes.tolist(),
            max_length=_named(self._fields, np.minimum(self._limits, fit.lengths.max(axis=1)).tolist()),
            too_long=self._too_long,
            top_up=top_up,
        )
        object.__setattr__(buckets, "_asked_limits", self._limits)
        return buckets


def _checked_lengths(source: ArrayLike, by: object) -> np.ndarray:
    lengths = np.asarray(source)
    if lengths.ndim != 1 or not len(lengths) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise UsageError("Buckets.fit takes records from open_records, or a non-empty list of whole numbers.")
    if by is not None:
        raise UsageError(f"by={by!r} names fields, and a list of lengths has none. Pass the records.")
    return lengths


def fields_to_fit(schema: Schema, by: str | Sequence[str] | None) -> tuple[str, ...]:
    """Those of `by`. By default all that have a length of their own, with the length field first."""
    if by is None:
        names = [f.name for f in schema.variable_fields if f.kind != "text" and not f.follows]
        return tuple(sorted(names, key=lambda name: name != schema.length_field))
    names = [by] if isinstance(by, str) or not isinstance(by, Iterable) else list(by)
    if not names:
        raise UsageError("by names no field. Leave it out to fit by all that have a length.")
    for name in names:
        _check_planned(schema, name)
    return tuple(dict.fromkeys(names))


def _check_planned(schema: Schema, name: str) -> None:
    field = schema[name]
    if field.variable and field.follows:
        raise UsageError(f"{name} follows {field.follows}, and is padded with it. Name {field.follows}.")
    if not field.variable or field.kind == "text":
        raise UsageError(
            f"{name} is {field.describe()}, so it has no length to batch by. The fields that have one are: "
            f"{', '.join(fields_to_fit(schema, None)) or 'none'}."
        )


def planned_lengths(records: RecordSet, fields: Sequence[str]) -> np.ndarray:
    """`[fields, records]`. Without a field, `records.lengths` stands for one."""
    if tuple(fields) in ((), (records.schema.length_field,)):
        return records.lengths[None]
    return np.stack([records.lengths_of(name) for name in fields])


def _by_field(option: str, value: Any) -> tuple[tuple[str, ...], list[Any]]:
    """The fields that an option names, and a value for each. A plain value is for the length field."""
    if not isinstance(value, Mapping):
        return (), [value]
    if not value or not all(isinstance(name, str) for name in value):
        raise UsageError(f"As a dict, {option} needs the names of one or more fields, and it is {value!r}.")
    return tuple(value), list(value.values())


def _named(fields: Sequence[str], values: Sequence[Any]) -> Any:
    """The reverse of `_by_field`."""
    return dict(zip(fields, values)) if fields else values[0]


def _limits(max_length: Any, fields: Sequence[str], defaults: Sequence[int]) -> tuple[int, ...]:
    """`max_length` for each field."""
    if max_length is None:
        return tuple(defaults)
    if not isinstance(max_length, Mapping):
        return (check_int("max_length", max_length),) * len(defaults)
    for name in max_length:
        if name not in fields:
            remedy = f"Name some of {', '.join(fields)}." if fields else "Pass one number."
            raise UsageError(f"max_length names {name!r}, and the buckets are not by such a field. {remedy}")
    limits = [check_int("max_length", max_length.get(name, limit)) for name, limit in zip(fields, defaults)]
    return tuple(limits or defaults)


def _check_mode(too_long: str, fields: Sequence[str]) -> None:
    check_mode(too_long)
    if too_long in ("crop", "split") and len(fields) > 1:
        raise UsageError(
            f"too_long={too_long!r} makes windows, and cannot tell which part of {fields[1]} goes with a window of "
            f'{fields[0]}. Pass too_long="drop" or "truncate". Or batch by the field to cut alone, as with '
            f"by={fields[0]!r}: fields that follow it are then cut with it, and the others stay whole."
        )


def _one_shape(fields: tuple[str, ...], lengths: Sequence[int], too_long: str, batch_size: int = 1) -> Shapes:
    _check_mode(too_long, fields)
    return Shapes(
        fields=fields,
        lengths=tuple((length,) for length in lengths),
        batch_sizes=(batch_size,),
        limits=tuple(lengths),
        alignments=(1,) * len(lengths),
        too_long=too_long,
    )


@dataclass(frozen=True)
class Packing:
    """One static shape, `[batch_size, length]`, with several whole records in each row.

    It wastes less than buckets do, but the model must respect `segment_ids`.

    Args:
        length: the positions in a row, of the length field. To pack several fields, a dict with the length of each.
            The first then has `segment_ids` and `positions`, and each other one `<field>_segment_ids` and
            `<field>_positions`. A record has the same segment id in all.
        batch_size: the rows in a global batch.
        gap: padding positions between neighbours, so that a convolution cannot reach across.
        too_long: what happens to a record above `length`; see `Buckets`.
        slots: the most records in a row. Values of whole records are `[rows, slots]`. By default it is what
            the records need, which differs between splits: fix it so that one compiled step serves them all.
        indexes: for each field that holds positions in a packed field, such as the edges of a graph, the name of
            that field. They are shifted with their record, so that they count within the row. Their padding points
            at the row's last position, which is kept free. They become int32 if their dtype cannot hold that.

    Example:
        packing = datapipe.Packing(length=4096, batch_size=16, gap=8, slots=48)
        graphs = datapipe.Packing({"pos": 512, "edges": 1024}, batch_size=1, indexes={"edges": "pos"})
    """

    length: int | Mapping[str, int]
    batch_size: int
    _: KW_ONLY
    gap: int = 0
    too_long: str = "error"
    slots: int | None = None
    indexes: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        fields, lengths = _by_field("length", self.length)
        object.__setattr__(self, "length", _named(fields, [check_int("length", n) for n in lengths]))
        for name, minimum in (("batch_size", 1), ("gap", 0)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), minimum))
        if self.slots is not None:
            object.__setattr__(self, "slots", check_int("slots, unless it is None,", self.slots))
        _check_mode(self.too_long, fields)
        if not isinstance(self.indexes, Mapping | None):
            raise UsageError(f'indexes must be a dict, such as {{"edges": "nodes"}}, not {self.indexes!r}.')
        object.__setattr__(self, "indexes", dict(self.indexes) if self.indexes else None)
        if self.indexes and self.too_long not in ("error", "drop"):
            raise UsageError(
                f"too_long={self.too_long!r} would cut away positions that indexes point at. Allow a greater length, "
                'or pass too_long="drop".'
            )

    def __hash__(self) -> int:
        return hash((self.batch_size, self.gap, self.slots))


def shapes_of(batching: Buckets | Packing | int, longest: int = 1) -> Shapes:
    """Any batching in one form. A plain batch size is one bucket, of length `longest`."""
    if isinstance(batching, Packing):
        fields, lengths = _by_field("length", batching.length)
        shapes = _one_shape(fields, lengths, batching.too_long, batching.batch_size)
        indexes = tuple((batching.indexes or {}).items())
        return replace(shapes, packed=True, gap=batching.gap, slots=batching.slots, indexes=indexes)
    if isinstance(batching, Buckets):
        fields, lengths = _by_field("lengths", batching.lengths)
        return Shapes(
            fields=fields,
            lengths=tuple(map(tuple, lengths)),
            batch_sizes=tuple(batching.batch_sizes),
            limits=tuple(_by_field("max_length", batching.max_length)[1]),
            asked_limits=batching._asked_limits,
            alignments=(1,) * len(lengths),
            too_long=batching.too_long,
            top_up=batching.top_up,
        )
    batch_size = check_int("batching, unless it is Buckets or Packing,", batching)
    return _one_shape((), [max(longest, 1)], "error", batch_size)


def shapes_for(schema: Schema, batching: Buckets | Packing | int, longest: int = 1) -> Shapes:
    """Like `shapes_of`, with what the schema adds. It checks that the fields are such as the batching needs."""
    shapes = shapes_of(batching, longest)
    fields = shapes.fields or ((schema.length_field,) if schema.length_field else ())
    for name in fields:
        _check_planned(schema, name)
    for name, target in shapes.indexes:
        _check_index(schema, name, schema[target].name, fields)
    if not fields:
        return shapes
    alignments = [math.lcm(*(f.bin for f in schema if name in (f.name, f.follows))) for name in fields]
    # The padding of indexes needs a position that no record has.
    targets = {target for _, target in shapes.indexes}
    limits = [
        limit - step * (name in targets) for name, limit, step in zip(fields, shapes.limits, alignments)
    ]
    return replace(shapes, fields=fields, limits=tuple(limits), alignments=tuple(alignments))


def _check_index(schema: Schema, name: str, target: str, packed: Sequence[str]) -> None:
    field = schema[name]
    if field.kind != "array" or np.dtype(field.dtype).kind not in "iu":
        raise UsageError(
            f"indexes says that {name} holds positions, and it is {field.describe()}. Store it as whole numbers."
        )
    if target not in packed:
        raise UsageError(
            f"indexes says that {name} holds positions in {target}, and the packed fields are "
            f"{', '.join(packed) or 'none'}. Name one of those, or give Packing a length for {target}."
        )
