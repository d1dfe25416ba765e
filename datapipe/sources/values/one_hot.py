"""One-hot DNA to base ids, a slab at a time."""

from typing import Any

import numpy as np

from datapipe._core.base_ids import INVALID, N, channel_ids
from datapipe._core.ragged import Column, Ragged
from datapipe.sources.values.findings import Findings, Unsuitable, first_in_each

_CACHED_POSITIONS = 1 << 16


def one_hot_layout(shape: tuple[Any, ...], channels: int) -> tuple[int | None, bool]:
    """The length of a one-hot record and whether its channels come first. Axes of size 1 are ignored."""
    axes = shape if len(shape) == 2 else tuple(size for size in shape if size != 1)
    if len(axes) == 2 and axes[1] == channels:
        return axes[0], False
    if len(axes) == 2 and axes[0] == channels:
        return axes[1], True
    raise Unsuitable(
        f"has records of shape {list(shape)}, not one-hots with {channels} channels first or last",
        f"If records lie along another axis, add axis=-1; if they are flat, add shape=-1x{channels}",
    )


def channels_last(column: Column, channels: int) -> Column:
    if isinstance(column, Ragged):
        return Ragged(column.values.reshape(-1, channels), column.offsets)
    _, channels_first = one_hot_layout(column.shape[1:], channels)
    if channels_first:
        return column.reshape(len(column), channels, -1).swapaxes(1, 2)
    return column.reshape(len(column), -1, channels)


def decode_one_hot(one_hot: Ragged, order: str, findings: Findings) -> Ragged:
    """`[positions, channels]` to ids. An all-zero position gives 0, which the caller trims or makes N."""
    values, channels = one_hot.values, channel_ids(order)
    ids = np.empty(len(values), np.uint8)
    for start in range(0, len(values), _CACHED_POSITIONS):
        block, target = values[start : start + _CACHED_POSITIONS], ids[start : start + _CACHED_POSITIONS]
        if len(channels) != 4 or not _decode_clean(block, channels, target):
            target[:] = _decode_any(block, channels)
    if ids.max(initial=0) == INVALID:
        for record, position, at in first_in_each(ids == INVALID, one_hot.offsets):
            shown = ", ".join(f"{float(value):g}" for value in values[at])
            findings.reject(
                record,
                f"[{shown}] at position {position} is neither one-hot nor N (all 0 or all 0.25)",
                f'Leave out ",dna={order}" to store the array as it is',
            )
    return Ragged(ids, one_hot.offsets)


def _decode_clean(block: np.ndarray, channels: list[int], ids: np.ndarray) -> bool:
    """Decodes four channels that hold only 0 and at most one 1. Returns False if they hold anything else."""
    block = np.ascontiguousarray(block)
    if block.itemsize == 1:
        hot = block.view(np.uint8)
        if hot.max() > 1:
            return False
    else:
        bits = block.view(f"u{block.itemsize}")
        hot = bits == np.ones(1, block.dtype).view(bits.dtype)[0]
        if np.count_nonzero(hot) != np.count_nonzero(bits):
            return False
    # One multiplication sums (16 + id) over a position's hot channels into the top byte of its four bytes.
    weights = sum((16 + base) << 8 * (3 - channel) for channel, base in enumerate(channels))
    sums = hot.view("<u4").reshape(-1) * np.uint32(weights)
    sums >>= np.uint32(24)
    ids[:] = sums
    if ids.max() >= 32:
        return False
    ids &= np.uint8(15)
    return True


def _decode_any(block: np.ndarray, channels: list[int]) -> np.ndarray:
    columns = np.ascontiguousarray(block.T, np.float32 if block.itemsize <= 4 else np.float64)
    filled = (columns != 0).sum(axis=0)
    ids = np.where(filled == 0, 0, INVALID)
    for column, base in zip(columns, channels):
        ids[(column == 1) & (filled == 1)] = base
    ids[((columns == 0.25).sum(axis=0) == 4) & (filled == 4)] = N
    return ids
