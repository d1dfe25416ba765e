"""What batching a list of lengths will cost, beside the alternatives."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datapipe.batching import Buckets, Packing
from datapipe.planning.plan import Plan

TILES = {"tpu": (8, 128), "gpu": (8, 8)}
"""The multiples of rows (for each replica) and of positions that fill an accelerator's tiles."""


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `Buckets.fit`."""

    max_shapes: int
    tokens_per_batch: int
    batch_multiple: int
    length_multiple: int
    max_length: int | None
    too_long: str

    def fit(self, lengths: np.ndarray, **changes: int) -> Buckets:
        return Buckets.fit(lengths, **vars(replace(self, **changes)))  # type: ignore[arg-type]


def cost_of(lengths: np.ndarray, batching: Buckets | Packing) -> dict[str, Any]:
    """`padding` is the share of real rows' positions that is padding; `filler` the share of all in filler rows."""
    plan = Plan(lengths, batching, shuffle=False)
    shapes = [
        {
            "length": length,
            "batch_size": rows,
            "rows": int(items),
            "steps": int(batches),
            "padding": float(1 - plan.pieces.lengths[members].sum(dtype=np.int64) / (items * length)),
        }
        for (rows, length), items, batches, members in zip(
            plan.shapes, plan.items, plan.batches, plan.members
        )
        if items
    ]
    real = int(plan.pieces.lengths.sum(dtype=np.int64))
    padded = sum(int(shape["rows"] * shape["length"]) for shape in shapes)
    total = sum(int(shape["steps"] * shape["batch_size"] * shape["length"]) for shape in shapes)
    return {
        "shapes": shapes,
        "steps_per_epoch": plan.steps_per_epoch,
        "positions": padded,
        "padding": 1 - real / padded,
        "filler": 1 - padded / total,
        "useful": real / total,
        "loss": plan.pieces.describe_loss(),
    }


def compare(lengths: np.ndarray, options: FitOptions) -> dict[str, dict[str, Any]]:
    fitted, single = options.fit(lengths), options.fit(lengths, max_shapes=1)
    geometric = Buckets.geometric(
        fitted.lengths[-1],
        options.tokens_per_batch,
        batch_multiple=options.batch_multiple,
        length_multiple=options.length_multiple,
    )
    row = min(single.lengths[0], options.max_length or single.lengths[0])
    if options.max_length is None:
        # Only a row that holds several records packs well when they are all of nearly one length.
        roomy = min(8 * int(np.median(lengths)), options.tokens_per_batch // options.batch_multiple)
        row = max(row, roomy // options.length_multiple * options.length_multiple)
    rows = options.tokens_per_batch // row // options.batch_multiple * options.batch_multiple
    alternatives: dict[str, Buckets | Packing] = {
        "fitted": fitted,
        "one_shape": single,
        "geometric": replace(geometric, max_length=fitted.max_length, too_long=fitted.too_long),
        "packing": Packing(row, rows, too_long=options.too_long),
    }
    return {name: cost_of(lengths, batching) for name, batching in alternatives.items()}
