"""Reading any spans of steps from the records that hold a series.

A record is checked and inflated whole, and overlapping windows need it many times. So the records that were read last
are kept in memory. If all fit there, each is read once.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.arrays import aligned_bytes, load_kernel
from datapipe._core.base_ids import N
from datapipe._core.hashing import derive
from datapipe._core.ragged import copy_runs, offsets_of, ranks_in_runs, round_up
from datapipe._core.shared_memory import SharedMemory
from datapipe._core.threads import ForkSafeLock
from datapipe.dataset.frames import Values, Window
from datapipe.dataset.part import Part
from datapipe.dataset.record_set import RecordSet
from datapipe.format.index import runs_within
from datapipe.format.schema import Field
from datapipe.format.series import Layout
from datapipe.storage import is_remote

KEPT_BYTES = min(1 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16)
"""The most that is kept of one split, unless a `shuffle_window` needs more."""
_LONG_BYTES = 256 << 10
_FEWEST_KEPT_PIECES = 1024  # larger ones would push each other out before their windows have come
_LOCAL_FETCH_BYTES = 8 << 20
_REMOTE_FETCH_BYTES = 64 << 20


class _Cuts(NamedTuple):
    """Of one field: `sizes[i]` bytes from byte `sources[i]` of a piece go to byte `targets[i]` of the result."""

    sources: np.ndarray
    targets: np.ndarray
    sizes: np.ndarray

    def part(self, chosen: np.ndarray) -> "_Cuts":
        return _Cuts(self.sources[chosen], self.targets[chosen], self.sizes[chosen])

    def copy(self, buffer: np.ndarray, piece_starts: np.ndarray, result: np.ndarray) -> None:
        load_kernel().copy(buffer, piece_starts + self.sources, result, self.targets, self.sizes)


class _Kept:
    """One field of some pieces, in a ring of bytes in which new ones overwrite the oldest.

    An *address* counts bytes without going round. If all pieces fit, each has its own, and they lie in order.

    Args:
        zeros: gives so many bytes, which hold all that changes.
    """

    def __init__(self, sizes: np.ndarray, capacity: int, zeros: Callable[[int], np.ndarray]) -> None:
        self._sizes = sizes
        self._own_addresses = offsets_of(sizes) if sizes.sum() <= capacity else None
        head = 8 * (len(sizes) + 1)
        memory = zeros(head + max(min(int(sizes.sum()), capacity), 1))
        # Addresses are kept plus 1, so that 0 is none.
        self._end, self._addresses = np.split(memory[:head].view(np.int64), [1])
        self.buffer = memory[head:]

    def has(self, pieces: np.ndarray) -> np.ndarray:
        return self._addresses[pieces] > max(self._end[0] - len(self.buffer), 0)

    def starts(self, pieces: np.ndarray) -> np.ndarray:
        return (self._addresses[pieces] - 1) % len(self.buffer)

    def add(self, pieces: np.ndarray, values: Values) -> None:
        sizes, capacity = self._sizes[pieces], len(self.buffer)
        if self._own_addresses is not None:
            addresses = self._own_addresses[pieces]
        elif 2 * sizes.sum() > capacity:
            return
        else:
            edges = offsets_of(sizes) + self._end[0]
            round_end = round_up(self._end[0] + 1, capacity)
            if edges[-1] > round_end:  # the piece that would go round begins at the start instead
                wrapping = edges.searchsorted(round_end, side="right") - 1
                edges[wrapping:] += round_end - edges[wrapping]
            addresses, self._end[0] = edges[:-1], edges[-1]
        load_kernel().copy(values.buffer, values.starts, self.buffer, addresses % capacity, sizes)
        self._addresses[pieces] = addresses + 1


class Steps:
    """The steps that some records hold. It can be pickled, and used in several threads and after a fork.

    The length field and its followers have steps. Any other field is given whole with each span.

    Args:
        records: the pieces.
        layout: of their series.
        pieces: a `STRETCH` for each record.
        keeps: false if no piece is needed twice.
        memory: of the original, in a copy. Pieces from a store are kept there, so that one worker fetches for all.
    """

    def __init__(
        self,
        records: RecordSet,
        layout: Layout,
        pieces: np.ndarray,
        keeps: bool = True,
        memory: SharedMemory | None = None,
    ) -> None:
        self.records = records
        self.layout = layout
        self.schema = records.schema
        self._arguments = (records, layout, pieces, keeps)
        # From here on a piece goes by its place along the series, which are laid end to end.
        lows = layout.offsets[pieces["series"]] + pieces["start"]
        highs = lows + pieces["end"] - pieces["start"]
        self._indices = np.lexsort((highs, lows))
        self._lows, self._highs = lows[self._indices], highs[self._indices]
        self.step_count = int((highs - lows).sum())
        self._capacity = KEPT_BYTES if keeps else 0
        self._kept: dict[str, _Kept] = {}
        self._is_on_store = any(is_remote(folder) for part in records.used_parts for folder in part.folders)
        self._fetch_bytes = _REMOTE_FETCH_BYTES if self._is_on_store else _LOCAL_FETCH_BYTES
        self._memory = (memory or SharedMemory()) if self._is_on_store and keeps else None
        self._lock = self._memory.lock if self._memory else ForkSafeLock()
        # Threads and workers take turns at a store, so that no two pay for the same piece.
        self._fetching = self._memory.long_lock if self._memory else contextlib.nullcontext()

    @classmethod
    def of_series(cls, part: Part, keeps: bool = True) -> "Steps":
        """All steps of a part that holds pieces."""
        assert part.series is not None
        return cls(RecordSet((part,)), part.series, part.series.pieces(part.name), keeps)

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (*self._arguments, self._memory)

    def has_steps(self, field: Field) -> bool:
        return self.schema.length_field in (field.name, field.follows)

    @cached_property
    def step_bytes(self) -> float:
        return sum(field.unit_bytes / field.bin for field in self.schema if self.has_steps(field))

    @cached_property
    def _sizes(self) -> dict[str, np.ndarray]:
        """The bytes of each field in each piece."""
        sizes = {}
        for field in self.schema:
            rows = self.records.lengths_of(field.name)[self._indices] if field.variable else np.ones(1)
            sizes[field.name] = np.broadcast_to(rows.astype(np.int64) * field.unit_bytes, len(self._indices))
        return sizes

    @cached_property
    def _piece_bytes(self) -> np.ndarray:
        return np.asarray(sum(self._sizes.values()))

    @cached_property
    def _total_bytes(self) -> int:
        return int(self._piece_bytes.sum())

    @property
    def _fits(self) -> bool:
        """Whether all pieces can be kept."""
        return self._total_bytes <= self._capacity

    @cached_property
    def _positions(self) -> np.ndarray:
        return self.records.stored_positions()[self._indices]

    def _piece_at(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        offsets = self.layout.offsets
        places = (offsets[series] + steps).clip(offsets[series], offsets[series + 1] - 1)
        return self._highs.searchsorted(places, side="right")

    def index_at(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The place among `records` of the piece that holds each step, or the nearest one of its series."""
        return self._indices[self._piece_at(series, steps)]

    def position_at(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Likewise, where that piece is stored."""
        return self._positions[self._piece_at(series, steps)]

    def _pieces_of(
        self, series: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first piece of each span, and how many it touches."""
        first, last = self.layout.offsets[series], self.layout.offsets[series + 1]
        lows, highs = np.maximum(first + starts, first), np.minimum(first + ends, last)
        firsts = self._highs.searchsorted(lows, side="right")
        return firsts, np.where(lows < highs, self._lows.searchsorted(highs) - firsts, 0)

    def read(
        self, series: np.ndarray, starts: np.ndarray, ends: np.ndarray, names: Sequence[str], crop: int = 0
    ) -> dict[str, Values]:
        """The steps from `starts` to `ends` of each series, back to back in a new buffer for each field.

        Beyond the ends of a series DNA is N, and all else 0. The other steps must be in `records`.

        Args:
            crop: the steps that followers leave out at each end. What is left must begin on a whole bin of theirs.
        """
        firsts, counts = self._pieces_of(series, starts, ends)
        spans = np.repeat(np.arange(len(series)), counts)
        pieces = firsts[spans] + ranks_in_runs(counts)
        offsets = self.layout.offsets
        shifts = self._lows[pieces] - (offsets[series] + starts)[spans]  # from a span's start to its piece's
        passes_ends = bool((starts < 0).any() or (offsets[series] + ends > offsets[series + 1]).any())
        results, cuts = {}, {}
        for name in names:
            field, piece_sizes = self.schema[name], self._sizes[name]
            unit = field.unit_bytes
            if self.has_steps(field):
                cropped = crop if field.follows else 0
                sizes = round_up(ends - starts - 2 * cropped, field.bin) // field.bin * unit
                piece_at = (shifts - cropped) // field.bin * unit
            else:
                sizes, piece_at = piece_sizes[firsts], (pieces - firsts[spans]) * piece_sizes[firsts][spans]
            edges = offsets_of(sizes)
            lows, highs = (at.clip(0, sizes[spans]) for at in (piece_at, piece_at + piece_sizes[pieces]))
            cuts[name] = _Cuts(np.where(lows < highs, lows - piece_at, 0), edges[spans] + lows, highs - lows)
            results[name] = Values(aligned_bytes(int(edges[-1])), edges[:-1], sizes // unit)
            if passes_ends:
                results[name].buffer.fill(N if field.kind == "dna" else 0)
        for group in self._read_together(names, crop):
            used = np.flatnonzero(sum(cuts[name].sizes for name in group))
            buffers = {name: results[name].buffer for name in group}
            self._fill(buffers, pieces[used], {name: cuts[name].part(used) for name in group})
        return results

    def _read_together(self, names: Sequence[str], crop: int) -> list[list[str]]:
        """Cropped fields are read by themselves if that saves inflating flanks that would not be kept anyway."""
        saves = crop > 0 and not self._is_on_store and not self._fits
        apart = [
            name for name in names if saves and self.schema[name].follows and self.schema[name].compressed
        ]
        return [group for group in ([name for name in names if name not in apart], apart) if group]

    def _fill(self, results: dict[str, np.ndarray], pieces: np.ndarray, cuts: dict[str, _Cuts]) -> None:
        """Makes the cuts: from the pieces that are kept, from short ones that are read whole, and from long ones."""
        missing = self._fill_from_kept(results, pieces, cuts)
        if not len(missing):
            return
        with self._fetching:
            pieces, cuts = pieces[missing], {name: cut.part(missing) for name, cut in cuts.items()}
            missing = self._fill_from_kept(results, pieces, cuts)  # another thread may have fetched some
            is_long = (self._piece_bytes[pieces[missing]] > _LONG_BYTES) & (not self._fits)
            short, long = missing[~is_long], missing[is_long]
            short = short[np.argsort(self._positions[pieces[short]], kind="stable")]
            positions = self._positions[pieces[short]]
            for fetched, found in self._fetch(pieces[short], list(results)):
                fetched_positions = self._positions[fetched]
                chosen = slice(*positions.searchsorted([fetched_positions[0], fetched_positions[-1] + 1]))
                which = fetched_positions.searchsorted(positions[chosen])
                for name, values in found.items():
                    cuts[name].part(short[chosen]).copy(values.buffer, values.starts[which], results[name])
        if len(long):
            self._fill_from_long(results, pieces[long], {name: cut.part(long) for name, cut in cuts.items()})

    def _fill_from_kept(
        self, results: dict[str, np.ndarray], pieces: np.ndarray, cuts: dict[str, _Cuts]
    ) -> np.ndarray:
        """Returns the places of the cuts that it could not make."""
        with self._lock:
            is_kept = self._are_kept(pieces, list(results))
            if not is_kept.all():
                pieces, cuts = pieces[is_kept], {name: cut.part(is_kept) for name, cut in cuts.items()}
            for name, result in results.items():
                kept = self._kept[name]
                cuts[name].copy(kept.buffer, kept.starts(pieces), result)
        return np.flatnonzero(~is_kept)

    def _fill_from_long(
        self, results: dict[str, np.ndarray], pieces: np.ndarray, cuts: dict[str, _Cuts]
    ) -> None:
        windows = {}
        for name, cut in cuts.items():
            field = self.schema[name]
            if self.has_steps(field):
                first, count = cut.sources // field.unit_bytes, cut.sizes // field.unit_bytes
                windows[name] = Window(first, count, max(int(count.max()), 1))
        for name, values in self.records.read(self._indices[pieces], list(results), windows).items():
            copy_runs(values.buffer, values.starts, results[name], cuts[name].targets, cuts[name].sizes)

    def _are_kept(self, pieces: np.ndarray, names: Sequence[str]) -> np.ndarray:
        is_kept = np.ones(len(pieces), bool)
        for name in names:
            if name not in self._kept:
                sizes = self._sizes[name]
                capacity = int(sizes.sum()) * self._capacity // max(self._total_bytes, 1)
                self._kept[name] = _Kept(sizes, capacity, partial(self._zeros, derive(name, capacity)))
            is_kept &= self._kept[name].has(pieces)
        return is_kept

    def _zeros(self, key: int, size: int) -> np.ndarray:
        return self._memory.region(key, size) if self._memory else np.zeros(size, np.uint8)

    def _fetch(
        self, pieces: np.ndarray, names: Sequence[str]
    ) -> Iterator[tuple[np.ndarray, dict[str, Values]]]:
        """Reads and keeps each of these pieces once, in stored order and a few megabytes at a time."""
        pieces = pieces[np.unique(self._positions[pieces], return_index=True)[1]]
        for run in runs_within(self._piece_bytes[pieces], self._fetch_bytes):
            found = self.records.read(self._indices[pieces[run]], names)
            with self._lock:
                self._are_kept(pieces[:0], names)
                for name, values in found.items():
                    self._kept[name].add(pieces[run], values)
            yield pieces[run], found

    def load(self, series: np.ndarray, starts: np.ndarray, ends: np.ndarray, names: Sequence[str]) -> None:
        """Brings the pieces of these spans into memory with few requests, for the reads that will follow."""
        firsts, counts = self._pieces_of(series, starts, ends)
        pieces = np.unique(np.repeat(firsts, counts) + ranks_in_runs(counts))
        if not self._fits:
            largest = max(_LONG_BYTES, self._capacity // _FEWEST_KEPT_PIECES)
            pieces = pieces[self._piece_bytes[pieces] <= largest]
        for run in runs_within(self._piece_bytes[pieces], self._fetch_bytes):
            with self._fetching:
                with self._lock:
                    missing = pieces[run][~self._are_kept(pieces[run], names)]
                for _ in self._fetch(missing, names):
                    pass

    def keep_at_least(self, size: int) -> None:
        """Makes room for this many bytes. If that is more than before, all pieces are forgotten."""
        with self._lock:
            if self._capacity < min(size, self._total_bytes):
                self._capacity = size
                self._kept = {}
