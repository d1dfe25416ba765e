"""The loops of reading, compiled by Numba: padding, flipping, shifting and one-hot encoding, a record at a time.

They work on bytes, so one compilation serves every dtype. None holds the GIL, and none starts threads of its own, which
would not survive a fork. Numba checks no index unless it is told to, so each loop checks each run before it touches it.

Importing this module takes about half a second, and a few seconds if Numba has no compiled copy. Converting never does.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

_BYTES = types.Array(types.uint8, 1, "C")
_GIVEN_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_NUMBERS = types.Array(types.int64, 1, "A", readonly=True)
_MASK = types.Array(types.boolean, 1, "A", readonly=True)
_INT32S = types.Array(types.int32, 1, "C")


def _compiled(*arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles at once, so that no thread is compiling when the process forks."""

    def compile_now(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return numba.njit(arguments, nogil=True, cache=True)(function)
        except (RuntimeError, OSError):  # no folder can take the compiled code
            return numba.njit(arguments, nogil=True)(function)

    return compile_now


@intrinsic
def _memmove(_: Any, target: Any, source: Any, size: Any) -> Any:
    """C's function, on addresses. With a constant size it becomes a load and a store."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        function = builder.module.declare_intrinsic("llvm.memmove", [pointer, pointer, arguments[2].type])
        addresses = [builder.inttoptr(address, pointer) for address in arguments[:2]]
        builder.call(function, [*addresses, arguments[2], ir.IntType(1)(0)])

    return types.void(types.int64, types.int64, types.int64), generate


@register_jitable
def _check(start: int, size: int, limit: int) -> None:
    if start < 0 or size < 0 or size > limit - start:
        raise IndexError("A record's values lie outside their array.")


@register_jitable
def _address(array: np.ndarray) -> Any:
    return np.int64(array.ctypes.data)


@register_jitable
def _move_item(target: int, source: int, size: int) -> None:
    """For the usual sizes of one value or position, this needs no call."""
    if size == 16:
        _memmove(target, source, 16)
    elif size == 8:
        _memmove(target, source, 8)
    elif size == 4:
        _memmove(target, source, 4)
    elif size == 2:
        _memmove(target, source, 2)
    else:
        _memmove(target, source, size)


@_compiled(_GIVEN_BYTES, _NUMBERS, _NUMBERS, _NUMBERS, types.int64, _BYTES)
def pad(
    source: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    targets: np.ndarray,
    unit: int,
    out: np.ndarray,
) -> None:
    """Copies `lengths[i]` units of `unit` bytes from byte `starts[i]` to unit `targets[i]`, and zeroes the rest.

    The targets must rise.
    """
    _check(0, len(targets), min(len(starts), len(lengths)))
    source_at, out_at, done = _address(source), _address(out), 0
    for i in range(len(targets)):
        target, size = targets[i] * unit, lengths[i] * unit
        _check(starts[i], size, len(source))
        _check(target - done, size, len(out) - done)
        if target > done:
            out[done:target] = 0
        _move_item(out_at + target, source_at + starts[i], size)
        done = target + size
    out[done:] = 0


@_compiled(_NUMBERS, _NUMBERS, _NUMBERS, _INT32S, _INT32S)
def number_segments(
    targets: np.ndarray,
    lengths: np.ndarray,
    slots: np.ndarray,
    segment_ids: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Gives the `lengths[i]` places from `targets[i]` the id `slots[i] + 1`, and numbers them from 0. The rest is 0."""
    _check(0, len(targets), min(len(lengths), len(slots)))
    limit, done = min(len(segment_ids), len(positions)), 0
    for i in range(len(targets)):
        _check(targets[i] - done, lengths[i], limit - done)
        segment_ids[done : targets[i]] = 0
        positions[done : targets[i]] = 0
        done = targets[i] + lengths[i]
        segment_ids[targets[i] : done] = slots[i] + 1
        numbers = positions[targets[i] : done]
        for position in range(len(numbers)):
            numbers[position] = position
    segment_ids[done:] = 0
    positions[done:] = 0


@_compiled(
    types.Array(types.int32, 2, "A", readonly=True),
    types.Array(types.int64, 2, "A", readonly=True),
    types.Array(types.int64, 2, "C"),
)
def find_segments(segment_ids: np.ndarray, lengths: np.ndarray, columns: np.ndarray) -> None:
    """Sets `columns[row, slot]` to where that slot's record begins. Both it and `lengths` are `[rows, slots]`."""
    _check(0, len(segment_ids), min(len(lengths), len(columns)))
    for row in range(len(segment_ids)):
        column = last = 0
        while column < segment_ids.shape[1]:
            segment = segment_ids[row, column]
            if segment > last:
                _check(segment - 1, 1, min(lengths.shape[1], columns.shape[1]))
                columns[row, segment - 1] = column
                column += max(lengths[row, segment - 1], 1)
                last = segment
            else:
                column += 1


@_compiled(_BYTES, _NUMBERS, _NUMBERS, _MASK, types.int64, types.boolean)
def reverse(
    data: np.ndarray, starts: np.ndarray, lengths: np.ndarray, chosen: np.ndarray, unit: int, is_dna: bool
) -> None:
    """Reverses the `chosen` runs, which count in units of `unit` bytes. Base ids are complemented too."""
    _check(0, len(starts), min(len(lengths), len(chosen)))
    before = np.empty(0, np.uint8)
    for i in range(len(starts)):
        if not chosen[i]:
            continue
        start, size = starts[i] * unit, lengths[i] * unit
        _check(start, size, len(data))
        if size > len(before):
            before = np.empty(2 * size, np.uint8)
        run_at, before_at = _address(data) + start, _address(before)
        _memmove(before_at, run_at, size)
        if unit == 1:
            run = data[start : start + size]
            for k in range(size):
                value = before[np.uint64(size - 1 - k)]  # an unsigned index lets the loop be vectorized
                run[k] = np.uint8(5 - value) if is_dna and np.uint8(value - 1) < np.uint8(4) else value
        else:
            for k in range(lengths[i]):
                _move_item(run_at + k * unit, before_at + size - (k + 1) * unit, unit)


@_compiled(_BYTES, _NUMBERS, _NUMBERS, _NUMBERS, types.int64, types.uint8)
def shift(
    data: np.ndarray, starts: np.ndarray, lengths: np.ndarray, shifts: np.ndarray, unit: int, filler: int
) -> None:
    """Moves each run to the right within itself, or left if its shift is negative. The gap gets the byte `filler`."""
    _check(0, len(starts), min(len(lengths), len(shifts)))
    for i in range(len(starts)):
        start, size = starts[i] * unit, lengths[i] * unit
        _check(start, size, len(data))
        gap = min(abs(shifts[i]), lengths[i]) * unit
        run_at = _address(data) + start
        if shifts[i] > 0:
            _memmove(run_at + gap, run_at, size - gap)
            data[start : start + gap] = filler
        elif shifts[i] < 0:
            _memmove(run_at, run_at + gap, size - gap)
            data[start + size - gap : start + size] = filler


@_compiled(_BYTES, _MASK, _NUMBERS, types.int64)
def swap_tracks(data: np.ndarray, chosen: np.ndarray, partners: np.ndarray, item: int) -> None:
    """`data` is equal parts, one for each of `chosen`, which are rows of a value of `item` bytes for each track."""
    row = len(partners) * item
    part = len(data) // max(len(chosen), 1)
    before = np.empty(row, np.uint8)
    data_at, before_at = _address(data), _address(before)
    for partner in partners:
        _check(partner, 1, len(partners))
    for i in range(len(chosen)):
        if chosen[i]:
            for start in range(i * part, (i + 1) * part - row + 1, row):
                _memmove(before_at, data_at + start, row)
                for track in range(len(partners)):
                    _move_item(data_at + start + track * item, before_at + partners[track] * item, item)


@_compiled(_GIVEN_BYTES, _GIVEN_BYTES, _BYTES)
def look_up(ids: np.ndarray, table: np.ndarray, out: np.ndarray) -> int:
    """Writes the row of each id, from a table of 256 rows. Returns the largest id."""
    row = len(table) // 256
    _check(0, len(ids) * row, len(out))
    out_at, table_at = _address(out), _address(table)
    for i in range(len(ids)):
        _move_item(out_at + i * row, table_at + ids[i] * row, row)
    largest = np.uint8(0)
    for i in range(len(ids)):
        largest = max(largest, ids[i])
    return int(largest)
