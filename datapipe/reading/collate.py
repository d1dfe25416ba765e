"""From the frames of some steps' records to their padded arrays, in NumPy."""

from collections.abc import Callable

import numpy as np

from datapipe._core.ragged import copy_runs, offsets_of
from datapipe.batching import Packing
from datapipe.dataset.fetch.fetcher import Frames
from datapipe.format.framing import Framing
from datapipe.planning.plan import packed_sizes
from datapipe.reading.spec import ArraySpec, BatchSpec

_ALIGNMENT = 64  # TensorFlow takes over an array without copying it only if it is aligned so


class Collator:
    def __init__(self, form: BatchSpec, framing: Framing) -> None:
        self._form, self._framing = form, framing
        self._specs = [form.arrays(bucket) for bucket in range(len(form.rows))]
        self._columns = {field.name: column for column, field in enumerate(form.schema.variable_fields)}
        self._aligned = {field.name for field in form.fields if form.is_aligned(field)}

    def collate(
        self,
        bucket: int,
        count: int,
        places: np.ndarray,
        ids: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        frames: Frames,
    ) -> dict[str, np.ndarray]:
        """Piece `i` is `lengths[i]` positions from `starts[i]` of record `ids[i]`, and goes to row `places[i]`.

        It gives `count` batches stacked, through all of whose rows `places` counts; when packing, through slots.
        """
        form, row_count = self._form, count * self._form.rows[bucket]
        specs = {
            key: ArraySpec((count, *shape), dtype) for key, (shape, dtype) in self._specs[bucket].items()
        }
        full = len(places) == row_count * (form.slots or 1)

        def placed(values: np.ndarray, spec: ArraySpec, filler: object = 0) -> np.ndarray:
            if full:
                return values.reshape(spec.shape)
            array = np.full(row_count * (form.slots or 1), filler, values.dtype)
            array[places] = values
            return array.reshape(spec.shape)

        batch = {}
        rows, row_starts = self._rows(places, lengths)
        value_at = self._framing.variable_at(frames.starts, frames.lengths)
        for field in form.fields:
            name, unit, spec = field.name, field.unit_bytes, specs[field.name]
            if not field.variable:
                at = frames.starts + self._framing.fixed_at[name]
                if full and not self._columns:
                    batch[name] = _strided(spec, frames.buffer, at[0], unit, self._framing.empty_size)
                else:
                    batch[name] = _padded(spec, frames.buffer, at, places * unit, np.full(len(at), unit))
                continue
            at, counts = value_at[name], frames.lengths[:, self._columns[name]]
            if field.kind == "text":
                text = np.empty(len(at), object)
                text[:] = [frames.buffer[i : i + n].tobytes() for i, n in zip(at.tolist(), counts.tolist())]
                batch[name] = placed(text, spec, b"")
            else:
                width = form.widths[name][bucket]
                if name in self._aligned:
                    at, counts = at + starts // field.bin * unit, -(-lengths // field.bin)
                    targets = rows * width + row_starts // field.bin
                else:
                    targets = places * width
                batch[name] = _padded(spec, frames.buffer, at, targets * unit, counts * unit)
            batch[f"{name}_length"] = placed(counts.astype(np.int32), specs[f"{name}_length"])
        batch["record_id"] = placed(ids, specs["record_id"], -1)
        batch["row_mask"] = np.zeros(specs["row_mask"].shape, bool)
        batch["row_mask"].reshape(-1)[rows] = True
        if form.has_offsets:
            batch["record_offset"] = placed(starts.astype(np.int32), specs["record_offset"])
        if form.slots is not None:
            positions = np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)
            targets = np.repeat(rows * form.lengths[0] + row_starts, lengths) + positions
            for key, values in (
                ("segment_ids", np.repeat(places % form.slots + 1, lengths)),
                ("positions", positions),
            ):
                batch[key] = np.zeros(specs[key].shape, np.int32)
                batch[key].reshape(-1)[targets] = values
        return batch

    def _rows(self, places: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
        """The row of each piece, and where in it the piece begins."""
        form = self._form
        if not isinstance(form.batching, Packing):
            return places, 0
        rows, slots = np.divmod(places, form.slots or 1)
        before = offsets_of(packed_sizes(lengths, form.batching.gap, form.alignment))[:-1]
        return rows, before - before[np.arange(len(places)) - slots]


def _allocate(spec: ArraySpec, make: Callable[..., np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """An aligned array, and its bytes."""
    room = make(spec.nbytes + _ALIGNMENT, np.uint8)
    raw = room[-room.ctypes.data % _ALIGNMENT :][: spec.nbytes]
    return raw.view(spec.dtype).reshape(spec.shape), raw


def _padded(
    spec: ArraySpec, source: np.ndarray, at: np.ndarray, targets: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    array, raw = _allocate(spec, np.empty if sizes.sum() == spec.nbytes else np.zeros)
    copy_runs(source, at, raw, targets, sizes)
    return array


def _strided(spec: ArraySpec, source: np.ndarray, start: int, unit: int, stride: int) -> np.ndarray:
    """Out of frames that are all of one size, in one copy."""
    array, raw = _allocate(spec, np.empty)
    rows = raw.reshape(-1, unit)
    rows[:] = np.ndarray(rows.shape, np.uint8, source.data, start, (stride, 1))
    return array
