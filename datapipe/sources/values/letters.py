"""Letters and one-hot arrays to base ids, a slab at a time."""

import numpy as np

from datapipe._core.ragged import Column, Ragged
from datapipe.dna import _AMBIGUOUS, _ID_OF_LETTER, _INVALID, _N, _channel_ids
from datapipe.sources.values.findings import Findings, count_in_each, first_in_each

_CACHED_POSITIONS = 1 << 16


def looks_like_dna(text: Column) -> bool:
    """Long enough to be no label, all IUPAC, and mostly plain bases."""
    letters = text.values.tobytes().upper() if isinstance(text, Ragged) else b""
    codes = letters.translate(None, b"ACGTUN")
    return len(letters) >= 8 * len(text) and not codes.strip(b"RYSWKMBDHV") and len(codes) * 10 < len(letters)


def from_letters(text: Ragged, findings: Findings, remedy: str) -> Ragged:
    ids = np.frombuffer(bytearray(text.values.data).translate(_ID_OF_LETTER), np.uint8)
    if ids.max(initial=0) > _N:
        for record, position, at in first_in_each(ids == _INVALID, text.offsets):
            letter = repr(bytes([text.values[at]]))[1:]
            findings.reject(record, f"{letter} at position {position} is not a base. {remedy}")
        findings.changes["ambiguity codes stored as N"] = count_in_each(ids == _AMBIGUOUS, text.offsets)
        np.minimum(ids, np.uint8(_N), out=ids)
    return Ragged(ids, text.offsets)


def from_one_hot(one_hot: Ragged, order: str, findings: Findings) -> Ragged:
    """`[positions, channels]` to ids. An all-zero position gives 0, which the caller trims or makes N."""
    values, channels = one_hot.values, _channel_ids(order)
    ids = np.empty(len(values), np.uint8)
    for start in range(0, len(values), _CACHED_POSITIONS):
        block, target = values[start : start + _CACHED_POSITIONS], ids[start : start + _CACHED_POSITIONS]
        if len(channels) != 4 or not _decode_clean(block, channels, target):
            target[:] = _decode_any(block, channels)
    if ids.max(initial=0) == _INVALID:
        for record, position, at in first_in_each(ids == _INVALID, one_hot.offsets):
            shown = ", ".join(f"{float(value):g}" for value in values[at])
            findings.reject(
                record,
                f"[{shown}] at position {position} is neither one-hot nor N (all 0 or all 0.25). "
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
    ids = np.where(filled == 0, 0, _INVALID)
    for column, base in zip(columns, channels):
        ids[(column == 1) & (filled == 1)] = base
    ids[((columns == 0.25).sum(axis=0) == 4) & (filled == 4)] = _N
    return ids
