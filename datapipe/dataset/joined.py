"""The parts that a join is made of: two side by side, columns in memory, and series cut into other pieces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.hashing import derive, digest
from datapipe._core.notices import warn
from datapipe._core.ragged import Column, Ragged, bytes_of, offsets_of, round_up
from datapipe._core.threads import ForkSafeLock
from datapipe.dataset.blocks import BlockOrder, BlockReader, Host
from datapipe.dataset.frames import Values, Window
from datapipe.dataset.part import Part, cut, values_of
from datapipe.dataset.steps import KEPT_BYTES, Steps
from datapipe.format.schema import Field, Schema
from datapipe.format.series import Layout
from datapipe.planning.lanes import StoredPart
from datapipe.storage import is_remote


class Columns(Part):
    """Fields in memory.

    Args:
        beside: the part that they are joined to.
    """

    def __init__(self, fields: Sequence[Field], columns: Mapping[str, Column], beside: Part) -> None:
        super().__init__(Schema.of(fields), beside.folder, beside.name, beside.manifest)
        self._columns = columns

    def __str__(self) -> str:
        return "the given arrays"

    def describe(self) -> str:
        return "arrays in memory"

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    @cached_property
    def fingerprint(self) -> str:
        arrays = [
            array
            for column in self._columns.values()
            for array in ((column.values, column.offsets) if isinstance(column, Ragged) else (column,))
        ]
        described = [f"{field.name} {field.describe()}" for field in self.schema]
        return f"{derive(*described, *(digest(bytes_of(array).data) for array in arrays)):016x}"

    @property
    def record_bytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values()) // len(self) + 1

    @property
    def folders(self) -> list[str]:
        return []

    def folders_of(self, name: str) -> list[str]:
        return []

    def lengths_of(self, name: str) -> np.ndarray:
        column = self._columns[name]
        return column.lengths.astype(np.int32) if isinstance(column, Ragged) else super().lengths_of(name)

    def source(self, record_id: int) -> dict[str, Any]:
        return {"file": None, "row": int(record_id)}

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None = None
    ) -> dict[str, Values]:
        return cut(self.schema, {name: values_of(self._columns[name][ids]) for name in names}, windows)


class Recut(Part):
    """The series of `part`, in the `pieces` of another dataset that has the same stretches."""

    holds_pieces = True

    def __init__(self, part: Part, pieces: np.ndarray) -> None:
        super().__init__(part.schema, part.folder, part.name, part.manifest)
        self._part, self._pieces = part, pieces
        self._steps = Steps.of_series(part, keeps=False)

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def fingerprint(self) -> str:
        return self._part.fingerprint

    @property
    def series(self) -> Layout:
        return self._steps.layout

    @property
    def record_bytes(self) -> int:
        return self._part.record_bytes * len(self._part) // len(self) + 1

    @property
    def folders(self) -> list[str]:
        return self._part.folders

    def folders_of(self, name: str) -> list[str]:
        return self._part.folders_of(name)

    def lengths_of(self, name: str) -> np.ndarray:
        bin = self.schema[name].bin
        return np.asarray(round_up(self._pieces["end"] - self._pieces["start"], bin) // bin, np.int32)

    def source(self, record_id: int) -> dict[str, Any]:
        piece = self._pieces[record_id]
        return self._part.source(int(self._steps.index_at(piece["series"], piece["start"])))

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None = None
    ) -> dict[str, Values]:
        pieces = self._pieces[ids]
        return cut(
            self.schema, self._steps.read(pieces["series"], pieces["start"], pieces["end"], names), windows
        )


class Joined(Part):
    """The records of `left`, under its ids, with further fields from `right`.

    Args:
        schema: a field that has more tracks here than in `left` gets the others from `right`.
        right_ids: for each id, that of the same record in `right`. None if they are the same.
    """

    def __init__(self, left: Part, right: Part, schema: Schema, right_ids: np.ndarray | None = None) -> None:
        super().__init__(schema, left.folder, left.name, left.manifest)
        self._left, self._right, self._right_ids = left, right, right_ids
        self.holds_pieces, self.is_excerpt = left.holds_pieces, left.is_excerpt

    def __str__(self) -> str:
        return f"{self._left} joined with {self._right}"

    def describe(self) -> str:
        return f"{self._left.describe()}, joined with {self._right.describe()}"

    def __len__(self) -> int:
        return len(self._left)

    @cached_property
    def fingerprint(self) -> str:
        ids = b"" if self._right_ids is None else self._right_ids.tobytes()
        return f"{derive(self._left.fingerprint, self._right.fingerprint, digest(ids)):016x}"

    @property
    def main(self) -> Part:
        return self._left.main

    @cached_property
    def series(self) -> Layout | None:
        """A chromosome has windows only if it has them on both sides."""
        ours, theirs = self._left.series, self._right.series
        if ours is None or theirs is None:
            return None
        return replace(
            ours,
            unmeasured=sorted({*ours.unmeasured, *theirs.unmeasured}),
            untiled=sorted({*ours.untiled, *theirs.untiled}),
        )

    @property
    def record_bytes(self) -> int:
        return self._left.record_bytes + self._right.record_bytes

    @property
    def folders(self) -> list[str]:
        return self._left.folders + self._right.folders

    def folders_of(self, name: str) -> list[str]:
        """A field that was written for one split alone has no statistics for the others."""
        ours, theirs = self._divided([name])
        if theirs and (self._right.name != self._left.name or self._right_ids is not None):
            return []
        found = [side.folders_of(name) for side, has in ((self._left, ours), (self._right, theirs)) if has]
        return [folder for folders in found for folder in folders] if all(found) else []

    def source(self, record_id: int) -> dict[str, Any]:
        return self._left.source(record_id)

    def _divided(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """The names to read from each side."""
        left = self._left.schema
        ours = [name for name in names if name in left]
        return ours, [
            name for name in names if name not in left or left[name].tracks != self.schema[name].tracks
        ]

    def _on_right(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._right_ids is None else self._right_ids[ids].astype(np.int64)

    def lengths_of(self, name: str) -> np.ndarray:
        if name in self._left.schema:
            return self._left.lengths_of(name)
        lengths = self._right.lengths_of(name)
        return lengths if self._right_ids is None else lengths[self._right_ids]

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None = None
    ) -> dict[str, Values]:
        ours, theirs = self._divided(names)
        left = self._left.read(ids, ours, windows) if ours else {}
        right = self._right.read(self._on_right(ids), theirs, windows) if theirs else {}
        return self._side_by_side(names, left, right)

    def _side_by_side(
        self, names: Sequence[str], left: dict[str, Values], right: dict[str, Values]
    ) -> dict[str, Values]:
        found = left | right
        for name in left.keys() & right.keys():
            columns = [
                left[name].to_column(self._left.schema[name]),
                right[name].to_column(self._right.schema[name]),
            ]
            arrays = [column.values if isinstance(column, Ragged) else column for column in columns]
            tracks = np.concatenate(arrays, axis=-1, dtype=self.schema[name].dtype)
            is_ragged = self.schema[name].variable
            found[name] = values_of(Ragged(tracks, offsets_of(left[name].lengths)) if is_ragged else tracks)
        return {name: found[name] for name in names}

    def scan(
        self, names: Sequence[str], ids: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, dict[str, Values]]]:
        ours, theirs = self._divided(names)
        if not theirs:
            return self._left.scan(names, ids)
        if ours:
            return super().scan(names, ids)
        return self._right.scan(names, self._right_ids if ids is None else self._on_right(ids))

    def column(self, ids: np.ndarray, name: str) -> Column:
        ours, theirs = self._divided([name])
        if ours and theirs:
            return super().column(ids, name)
        return self._left.column(ids, name) if ours else self._right.column(self._on_right(ids), name)

    def known_moments(self, ids: np.ndarray, name: str, axis: int) -> tuple[list[np.ndarray], np.ndarray]:
        ours, theirs = self._divided([name])
        if (ours and theirs) or (theirs and self._right_ids is not None):
            return [], ids
        return (self._left if ours else self._right).known_moments(ids, name, axis)

    @property
    def is_shuffled(self) -> bool:
        return self._left.is_shuffled

    @property
    def positions(self) -> np.ndarray:
        return self._left.positions

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        return self._left.ids_at(positions)

    @cached_property
    def _is_in_one_order(self) -> bool:
        """Whether a block of the left is one of the right too."""
        if self._right_ids is not None or not self._right.folders:
            return False
        return np.array_equal(self._left.positions, self._right.positions)

    @property
    def layout(self) -> StoredPart:
        ours = self._left.layout
        if not self._is_in_one_order:
            return ours
        theirs = self._right.layout
        edges = np.union1d(*(offsets_of(np.array(side.shard_records)) for side in (ours, theirs)))
        return StoredPart(np.diff(edges).tolist(), ours.size + theirs.size, max(ours.overlap, theirs.overlap))

    def by_blocks(self, edges: np.ndarray, lane_of_block: np.ndarray, host: Host) -> BlockReader:
        read_left = self._left.by_blocks(edges, lane_of_block, host)
        if self._is_in_one_order:
            read_right = self._right.by_blocks(edges, lane_of_block, host)
        else:
            read_right = _InAnyOrder(self._right).read

        def read(
            ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None, order: BlockOrder
        ) -> dict[str, Values]:
            ours, theirs = self._divided(names)
            left = read_left(ids, ours, windows, order) if ours else {}
            right = read_right(self._on_right(ids), theirs, windows, order) if theirs else {}
            return self._side_by_side(names, left, right)

        return read


class _InAnyOrder:
    """Reads a part whose order the blocks do not follow. From a store, its fields are fetched once if they fit."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._chosen: dict[tuple[str, ...], Part] = {}
        self._lock = ForkSafeLock()

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None, order: BlockOrder
    ) -> dict[str, Values]:
        with self._lock:
            if tuple(names) not in self._chosen:
                self._chosen[tuple(names)] = self._choose(names)
        return self._chosen[tuple(names)].read(ids, names, windows)

    def _choose(self, names: Sequence[str]) -> Part:
        part = self._part
        if not any(map(is_remote, part.folders)):
            return part
        fields = [part.schema[name] for name in names]
        rows = [int(part.lengths_of(f.name).sum(dtype=np.int64)) if f.variable else len(part) for f in fields]
        if sum(count * field.unit_bytes for count, field in zip(rows, fields)) > KEPT_BYTES:
            warn(
                f"{part} is stored in another order than the records that it is joined to, so it is read with one "
                "request for every record, which is slow and costly. Store the join with datapipe.write."
            )
            return part
        plain = [Field(field.name, field.kind, field.dtype, field.shape) for field in fields]
        return Columns(plain, part.columns(np.arange(len(part)), names), part)
