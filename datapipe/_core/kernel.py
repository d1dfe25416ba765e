"""The loops of reading, compiled by Numba. `place` pads, flips, shifts and one-hot encodes each record in one visit.

They work on bytes, so one compilation serves every dtype. None holds the GIL, and none starts threads of its own, which
would not survive a fork. Numba checks no index unless it is told to, so each loop checks each run before it touches it.

Importing this module takes about a second, and a few seconds if Numba has no compiled copy. Converting never does.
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
_TABLE = types.Array(types.int64, 2, "A", readonly=True)
_INT32S = types.Array(types.int32, 1, "C")
_INT = types.int64
_POINTER = ir.IntType(8).as_pointer()
_PIECES_IN_A_CALL = 256
_CACHE_LINE = 64
_PREFETCHED_BYTES = 1024  # of each piece: the processor then sees the pattern


def _compiled(*arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles at once, so that no thread is compiling when the process forks."""

    def compile_now(function: Callable[..., Any]) -> Callable[..., Any]:
        # NUMBA_DISABLE_JIT is set to debug other code. Python could not run these loops.
        is_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            return numba.njit(arguments, nogil=True, cache=True)(function)
        except (RuntimeError, OSError):  # no folder can take the compiled code
            return numba.njit(arguments, nogil=True)(function)
        finally:
            numba.config.DISABLE_JIT = is_disabled

    return compile_now


@intrinsic
def _memmove(_: Any, target: Any, source: Any, size: Any) -> Any:
    """C's function, on addresses. With a constant size it becomes a load and a store."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function = builder.module.declare_intrinsic("llvm.memmove", [_POINTER, _POINTER, arguments[2].type])
        addresses = [builder.inttoptr(address, _POINTER) for address in arguments[:2]]
        builder.call(function, [*addresses, arguments[2], ir.IntType(1)(0)])

    return types.void(_INT, _INT, _INT), generate


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Asks the processor to bring an address into its cache. A bad one does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_POINTER, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_POINTER], kind)
        builder.call(function, [builder.inttoptr(arguments[0], _POINTER), word(0), word(2), word(1)])

    return types.void(_INT), generate


@intrinsic
def _call(_: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    """Calls the C function at an address with six integers. Numba cannot cache a call through ctypes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 6)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return _INT(*[_INT] * 7), generate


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


@_compiled(_GIVEN_BYTES, _NUMBERS, _BYTES, _NUMBERS, _NUMBERS)
def copy(
    source: np.ndarray, starts: np.ndarray, out: np.ndarray, targets: np.ndarray, sizes: np.ndarray
) -> None:
    """Copies `sizes[i]` bytes from `source[starts[i] :]` to `out[targets[i] :]`."""
    _check(0, len(starts), min(len(targets), len(sizes)))
    for i in range(len(starts)):
        _check(starts[i], sizes[i], len(source))
        _check(targets[i], sizes[i], len(out))
        _prefetch(_address(source) + starts[min(i + 4, len(starts) - 1)])
        _memmove(_address(out) + targets[i], _address(source) + starts[i], sizes[i])


@_compiled(_INT, _INT, _NUMBERS, _NUMBERS, _BYTES)
def gather(write: int, process: int, addresses: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> bool:
    """Fills `out[offsets[i] : offsets[i + 1]]` from `addresses[i]`, and says whether all could be read.

    Only the system touches those addresses: `write` is where its `process_vm_writev` is.
    """
    _check(0, len(addresses) + 1, len(offsets))
    pieces = np.empty((_PIECES_IN_A_CALL + 1, 2), np.int64)
    target = pieces[_PIECES_IN_A_CALL]
    for first in range(0, len(addresses), _PIECES_IN_A_CALL):
        stop = min(first + _PIECES_IN_A_CALL, len(addresses))
        for i in range(first, stop):
            size = offsets[i + 1] - offsets[i]
            pieces[i - first, 0], pieces[i - first, 1] = addresses[i], size
            for line in range(0, min(size, _PREFETCHED_BYTES), _CACHE_LINE):
                _prefetch(addresses[i] + line)
        size = offsets[stop] - offsets[first]
        _check(offsets[first], size, len(out))
        target[0], target[1] = _address(out) + offsets[first], size
        if _call(write, process, _address(pieces), stop - first, _address(target), 1, 0) != target[1]:
            return False
    return True


@register_jitable
def _copy_reversed(source: np.ndarray, target: np.ndarray, unit: int, is_dna: bool) -> None:
    size = len(target)
    if unit > 1:
        for at in range(0, size, unit):
            _move_item(_address(target) + at, _address(source) + size - unit - at, unit)
        return
    for at in range(size):
        value = source[np.uint64(size - 1 - at)]  # an unsigned index lets the loop be vectorized
        target[at] = np.uint8(5 - value) if is_dna and np.uint8(value - 1) < np.uint8(4) else value


@register_jitable
def _look_up(ids: np.ndarray, rows: np.ndarray, target_at: int, size: int) -> None:
    rows_at = _address(rows)
    if size == 16:  # four channels of float32
        for at in range(len(ids)):
            _memmove(target_at + at * 16, rows_at + ids[at] * 16, 16)
    else:
        for at in range(len(ids)):
            _move_item(target_at + at * size, rows_at + ids[at] * size, size)


@_compiled(
    _GIVEN_BYTES, _INT, _TABLE, _INT, types.boolean, _GIVEN_BYTES, _NUMBERS, _INT, types.boolean, _BYTES
)
def place(
    source: np.ndarray,
    skipped: int,
    runs: np.ndarray,
    unit: int,
    is_dna: bool,
    rows: np.ndarray,
    targets: np.ndarray,
    origin: int,
    pads: bool,
    out: np.ndarray,
) -> None:
    """Writes each record, as its column of `runs` describes it, to position `targets[i] - origin` of `out`.

    Args:
        skipped: the bytes that the runs count before `source` begins.
        runs: see `Runs.table`.
        unit: the bytes of a position in `source`.
        is_dna: whether a flipped record is complemented, and what a shift brings in is N and not 0.
        rows: the bytes that replace each of the 256 values of a byte, or none.
        pads: whether the rest of `out` is zeroed. The targets must then rise.
    """
    _check(0, 6, runs.shape[0])
    _check(0, len(targets), runs.shape[1])
    size = len(rows) // 256 or unit
    ids, done = np.empty(0, np.uint8), 0
    for i in range(len(targets)):
        start, length, low, high = runs[0, i] - skipped, runs[1, i], runs[2, i], runs[3, i]
        shift, flipped = runs[4, i], runs[5, i]
        at = (targets[i] - origin) * size
        _check(start, length * unit, len(source))
        _check(at - done, length * size, len(out) - done)
        if pads:
            out[done:at] = 0
            done = at + length * size
        if len(rows) and len(ids) < length * unit:
            ids = np.empty(2 * length * unit, np.uint8)
        record = ids[: length * unit] if len(rows) else out[at : at + length * unit]
        if low > 0 or high < length:
            record[: low * unit] = record[high * unit :] = 5 if is_dna else 0
        if high > low:
            first = length - high + shift if flipped else low - shift
            _check(first, high - low, length)
            _check(low, high - low, length)
            kept = source[start + first * unit : start + (first + high - low) * unit]
            if flipped:
                _copy_reversed(kept, record[low * unit : high * unit], unit, is_dna)
            else:
                _move_item(_address(record) + low * unit, _address(kept), len(kept))
        if len(rows):
            _look_up(record[:length], rows, _address(out) + at, size)
    if pads:
        out[done:] = 0


@_compiled(_BYTES, _NUMBERS, _NUMBERS, _NUMBERS, _INT)
def swap_tracks(
    data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, partners: np.ndarray, item: int
) -> None:
    """The `sizes[i]` bytes from `starts[i]` are rows of a value of `item` bytes for each track."""
    _check(0, len(starts), len(sizes))
    for partner in partners:
        _check(partner, 1, len(partners))
    before = np.empty(len(partners) * item, np.uint8)
    for i in range(len(starts)):
        _check(starts[i], sizes[i], len(data))
        for row in range(starts[i], starts[i] + sizes[i] - len(before) + 1, len(before)):
            _memmove(_address(before), _address(data) + row, len(before))
            for track in range(len(partners)):
                _move_item(
                    _address(data) + row + track * item, _address(before) + partners[track] * item, item
                )


@_compiled(_NUMBERS, _NUMBERS, _NUMBERS, _INT, _INT32S, _INT32S)
def number_segments(
    lengths: np.ndarray,
    slots: np.ndarray,
    targets: np.ndarray,
    origin: int,
    segment_ids: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Gives each packed record the id `slots[i] + 1`, and numbers its positions from 0. The rest is 0."""
    _check(0, len(targets), min(len(lengths), len(slots)))
    limit, done = min(len(segment_ids), len(positions)), 0
    for i in range(len(targets)):
        start = targets[i] - origin
        _check(start - done, lengths[i], limit - done)
        segment_ids[done:start] = positions[done:start] = 0
        done = start + lengths[i]
        segment_ids[start:done] = slots[i] + 1
        numbers = positions[start:done]
        for position in range(len(numbers)):
            numbers[position] = position
    segment_ids[done:] = positions[done:] = 0
