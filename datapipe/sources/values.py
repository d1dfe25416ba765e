"""From values as a source has them to stored ones: letters, one-hots and numbers, and the records that are bad."""

import functools
import math
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datapipe._core.base_ids import GAP, INVALID, N, channel_ids, letter_table
from datapipe._core.ragged import Column, Ragged
from datapipe.errors import DataError

PROTEIN = "ACDEFGHIKLMNPQRSTVWYX"
_CACHED_POSITIONS = 1 << 16


class BadRecord(Exception):
    """Why a record cannot be stored, and the way out. Whoever catches it knows the place.

    Attributes:
        reason, remedy: sentences without their full stop. In the reason, "it" is the value at fault.
        is_rare: false where most records may be alike, so that skipping them would be harmful advice.
        field: the field at fault, if the catcher cannot know it.
    """

    def __init__(self, reason: str, remedy: str, is_rare: bool = True, field: str = "") -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy, self.is_rare, self.field = reason, remedy, is_rare, field

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}"

    def at(self, place: str) -> DataError:
        """The error that stops a job. The place takes that of a leading "it"."""
        if self.reason.startswith("it "):
            return DataError(f"{place}{str(self).removeprefix('it')}.")
        return DataError(f"{place}: {self}.")


@dataclass
class Findings:
    """What was found in one field of some neighbouring records, which are numbered from 0.

    Attributes:
        bad: the first fault of each bad record.
        changes: for each kind of deliberate change, how many there were in each record.
        untrimmed: each record's length before `trim`.
        unpadded: the sizes of each record's last axes before `pad`, as int32 `[records, axes]`.
    """

    bad: dict[int, BadRecord] = field(default_factory=dict)
    changes: dict[str, np.ndarray] = field(default_factory=dict)
    untrimmed: np.ndarray | None = None
    unpadded: np.ndarray | None = None

    def reject(self, record: int, reason: str, remedy: str, is_rare: bool = True) -> None:
        self.bad.setdefault(record, BadRecord(reason, remedy, is_rare))

    def count(self, what: str, changed: np.ndarray, offsets: np.ndarray) -> None:
        """Notes a kind of change, given a flat mask of the changed values and where the records begin in it."""
        if changed.any():
            self.changes[what] = count_in_each(changed, offsets)

    def add(self, single: "Findings", records: range, total: int) -> None:
        """Takes what was found in a single value as found in each of `records`, of `total` in all."""
        where = slice(records.start, records.stop)
        if single.bad:
            self.bad.update(dict.fromkeys(records, single.bad[0]))
        for what, counts in single.changes.items():
            self.changes.setdefault(what, np.zeros(total, np.int64))[where] = counts[0]
        if single.untrimmed is not None:
            if self.untrimmed is None:
                self.untrimmed = np.zeros(total, np.int64)
            self.untrimmed[where] = single.untrimmed[0]
        if single.unpadded is not None:
            if self.unpadded is None:
                self.unpadded = np.zeros((total, single.unpadded.shape[1]), np.int32)
            self.unpadded[where] = single.unpadded[0]


def first_in_each(wrong: np.ndarray, offsets: np.ndarray) -> list[tuple[int, int, int]]:
    """`(record, position, flat index)` of the first true value in each record of a flat mask."""
    places = np.flatnonzero(wrong)
    records, firsts = np.unique(offsets.searchsorted(places, side="right") - 1, return_index=True)
    places = places[firsts]
    return list(zip(records.tolist(), (places - offsets[records]).tolist(), places.tolist()))


def count_in_each(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The true values in each record of a flat mask."""
    return np.diff(np.flatnonzero(mask).searchsorted(offsets))


@dataclass(frozen=True)
class _Encoding:
    """A byte's entry in `table` is its id, up to `last_id`.

    The entries above it stand for `substitutes`, in order: kinds of letter that get the last id, and are counted.
    """

    table: bytes
    last_id: int
    substitutes: tuple[str, ...]
    member: str

    @classmethod
    def of(cls, ids: Mapping[str, int], substitutes: Mapping[str, str], member: str) -> "_Encoding":
        table, last_id = bytearray([INVALID] * 256), max(ids.values())
        for code, letters in enumerate(substitutes.values(), last_id + 1):
            for letter in letters + letters.lower():
                table[ord(letter)] = code
        for letter, code in ids.items():
            table[ord(letter)] = code
        return cls(bytes(table), last_id, tuple(substitutes), member)

    def encode(self, text: Ragged, findings: Findings, remedy: str) -> Ragged:
        ids = np.frombuffer(bytearray(text.values.data).translate(self.table), np.uint8)
        if ids.max(initial=0) > self.last_id:
            reject_letters(text, ids == INVALID, self.member, findings, remedy)
            for code, what in enumerate(self.substitutes, self.last_id + 1):
                findings.count(what, ids == code, text.offsets)
            np.minimum(ids, np.uint8(self.last_id), out=ids)
        return Ragged(ids, text.offsets)


def ids_in(alphabet: str) -> dict[str, int]:
    """Case is ignored, unless the alphabet has letters of both."""
    ids = {letter: code for code, letter in enumerate(alphabet, 1)}
    if alphabet.isupper() or alphabet.islower():
        ids |= {letter.swapcase(): code for letter, code in ids.items() if letter.isascii()}
    return ids


_BASE_SUBSTITUTES = ("ambiguity codes stored as N", "X stored as N", "gaps and '.' stored as N")
_DNA = _Encoding(letter_table(GAP), N, _BASE_SUBSTITUTES, "a base")
_PROTEIN = _Encoding.of(
    ids_in(PROTEIN),
    {"other letters stored as X": string.ascii_uppercase, "gaps and stops stored as X": "-.*"},
    "an amino acid",
)


def encode_dna(text: Ragged, findings: Findings, remedy: str) -> Ragged:
    """Base ids. U is T. Ambiguity codes, X, '.' and gaps are N, so that every position stays where it is."""
    return _DNA.encode(text, findings, remedy)


def encode_protein(text: Ragged, findings: Findings, remedy: str) -> Ragged:
    """Ids in `PROTEIN`. Any other letter, a gap and a stop are X."""
    return _PROTEIN.encode(text, findings, remedy)


def encode_letters(text: Ragged, alphabet: str, findings: Findings, remedy: str) -> Ragged:
    """Ids in `alphabet`. A record with any other letter is bad."""
    return _encoding_of(alphabet).encode(text, findings, remedy)


@functools.lru_cache(maxsize=16)
def _encoding_of(alphabet: str) -> _Encoding:
    return _Encoding.of(ids_in(alphabet), {}, f"in the alphabet {alphabet}")


def looks_like_dna(text: Ragged) -> bool:
    """Long enough to be no label, all IUPAC, mostly plain bases, and not just a letter or two that may be codes."""
    letters = text.values.tobytes().upper().replace(b"U", b"T")
    codes = letters.translate(None, b"ACGTN")
    kinds_of_base = sum(base in letters for base in b"ACGT")
    if len(letters) < 8 * len(text) or codes.strip(b"RYSWKMBDHV") or 10 * len(codes) >= len(letters):
        return False
    return kinds_of_base >= 3 or (not codes and len(letters) >= 100 * len(text))


def reject_letters(text: Ragged, wrong: np.ndarray, member: str, findings: Findings, remedy: str) -> None:
    """Rejects each record in which the flat mask `wrong` is set, naming its first such letter."""
    for record, position, at in first_in_each(wrong, text.offsets):
        letter = repr(bytes([text.values[at]])).removeprefix("b")
        findings.reject(record, f"{letter} at position {position} is not {member}", remedy)


def one_hot_layout(shape: tuple[Any, ...], channels: int) -> tuple[int | None, bool]:
    """The length of a one-hot record and whether its channels come first. Axes of size 1 are ignored."""
    axes = shape if len(shape) == 2 else tuple(size for size in shape if size != 1)
    if len(axes) == 2 and axes[1] == channels:
        return axes[0], False
    if len(axes) == 2 and axes[0] == channels:
        return axes[1], True
    raise BadRecord(
        f"it has records of shape {list(shape)}, not one-hots with {channels} channels first or last",
        f"If records lie along another axis, add axis=-1; if they are flat, add shape=-1x{channels}",
    )


def channels_last(column: Column, channels: int) -> Column:
    if isinstance(column, Ragged):
        return Ragged(column.values.reshape(-1, channels), column.offsets)
    _, channels_first = one_hot_layout(column.shape[1:], channels)
    if channels_first:
        return column.reshape(len(column), channels, -1).swapaxes(1, 2)
    return column.reshape(len(column), -1, channels)


def without_full_positions(bits: Ragged) -> Ragged:
    """An N of 0.25 in each channel has all of them set once it is saved as bits. It becomes the N of all zeros."""
    return Ragged(bits.values * ~bits.values.all(axis=1, keepdims=True), bits.offsets)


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


@dataclass(frozen=True)
class Calibration:
    """How stored numbers give physical ones: `value * scale + offset`, or NaN for one of `fill_values`.

    With `unsigned`, signed integers stand for the unsigned ones that have the same bits.
    """

    scale: float = 1.0
    offset: float = 0.0
    fill_values: tuple[float, ...] = ()
    unsigned: bool = False

    def _unsigned(self, values: np.ndarray) -> np.ndarray:
        return values.view(f"u{values.itemsize}") if self.unsigned and values.dtype.kind == "i" else values

    def is_missing(self, values: np.ndarray) -> np.ndarray:
        missing = np.zeros(values.shape, bool)
        with np.errstate(over="ignore"):
            for fill in self.fill_values:
                # A float32 dataset may have its fill value as a float64, which it cannot equal.
                stored = values.dtype.type(fill) if values.dtype.kind == "f" else fill
                missing |= values == stored
                if self.unsigned:
                    missing |= self._unsigned(values) == stored
        return missing

    def apply(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            physical = self._unsigned(values).astype(np.float64) * self.scale + self.offset
            physical[self.is_missing(values)] = np.nan
            return physical.astype(physical_dtype(values.dtype))


def physical_dtype(stored: np.dtype) -> np.dtype:
    """float32 if it can tell all stored values apart, or else float64."""
    return np.promote_types(stored, np.float32)


def cast(runs: Ragged, dtype: str, findings: Findings, *, rounding: bool = True) -> Ragged:
    """Converts numbers, rejecting the records that `converted` finds wrong."""
    values = runs.values
    if values.dtype == dtype:
        return runs
    result, wrong = converted(values, np.dtype(dtype), rounding)
    if wrong.any():
        unit = math.prod(values.shape[1:])
        for record, _, at in first_in_each(wrong.reshape(-1), runs.offsets * unit):
            findings.reject(record, f"{values.flat[at]} does not fit {dtype}", "Give a wider dtype")
    return replace(runs, values=result)


def converted(values: np.ndarray, dtype: np.dtype, rounding: bool) -> tuple[np.ndarray, np.ndarray]:
    """The values in another dtype, and where they overflow, lose an integer or, unless that is allowed, are rounded."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind in "fc" and dtype.kind in "fc":
            changed = np.isinf(result) if rounding else result != values
            return result, changed & np.isfinite(values)
        if values.dtype.kind == "b":
            return result, np.zeros(values.shape, bool)
        back = result.real.astype(values.dtype)
        return result, (back != values) | ~_within(values, dtype) | ~_within(result.real, values.dtype)


def _within(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whether values lie in an integer type's range. A cast from outside it may wrap and still come back."""
    if dtype.kind not in "iu" or values.dtype.kind == "b":
        return np.ones(values.shape, bool)
    limits = np.iinfo(dtype)
    if values.dtype.kind == "f":
        wide = values.astype(np.promote_types(values.dtype, np.float64))
        return (wide >= float(limits.min)) & (wide < float(limits.max + 1))
    source, number = np.iinfo(values.dtype), values.dtype.type
    return (values >= number(max(limits.min, source.min))) & (values <= number(min(limits.max, source.max)))
