"""Bases and tokens, for NumPy arrays and for tensors inside `tf.data`.

Base ids are 0 padding, 1 A, 2 C, 3 G, 4 T and 5 N.
"""

from typing import Any

import numpy as np

from datapipe._core.arrays import backend_of, is_tensor
from datapipe._core.checks import check_int
from datapipe.errors import DataError, UsageError

__all__ = ["KmerEncoder", "decode", "encode", "one_hot", "reverse_complement"]

_BASES = "ACGTN"
_N = 5
_AMBIGUOUS = 6  # an IUPAC code other than N: stored as N, and counted
_INVALID = 255
_COMPLEMENT = np.array([0, 4, 3, 2, 1, 5], np.uint8)


def _letter_table() -> bytes:
    ids = {"A": 1, "C": 2, "G": 3, "T": 4, "U": 4, "N": _N} | dict.fromkeys("RYSWKMBDHV", _AMBIGUOUS)
    return bytes(ids.get(chr(code).upper(), _INVALID) if code < 128 else _INVALID for code in range(256))


_ID_OF_LETTER = _letter_table()


def _channel_ids(order: str) -> list[int]:
    """The base id of each channel of a one-hot array."""
    letters = order.upper().replace("U", "T")
    if sorted(letters) not in (sorted("ACGT"), sorted(_BASES)):
        raise UsageError(f"{order!r} is not a base order. Name each of A, C, G and T once, such as ACGT.")
    return [_BASES.index(letter) + 1 for letter in letters]


def encode(text: Any) -> Any:
    """Text to uint8 base ids. Case is ignored, U is T, and other IUPAC codes are N.

    One string gives `[length]`. A list or a tensor of strings gives `[count, longest]`, padded with 0.
    """
    if is_tensor(text):
        return _encode_tensor(text)
    if not isinstance(text, str | bytes):
        rows = [encode(item) for item in text]
        ids = np.zeros((len(rows), max(map(len, rows), default=0)), np.uint8)
        for padded, row in zip(ids, rows):
            padded[: len(row)] = row
        return ids
    letters = text.encode("ascii", "replace") if isinstance(text, str) else text
    translated = letters.translate(_ID_OF_LETTER)
    if (at := translated.find(_INVALID)) >= 0:
        raise DataError(f"{text[at : at + 1]!r} at position {at} is not a base or an IUPAC code.")
    return np.minimum(np.frombuffer(translated, np.uint8), np.uint8(_N))


def _encode_tensor(text: Any) -> Any:
    tf = backend_of(text).tf
    lengths = tf.strings.length(text)
    longest = tf.maximum(tf.reduce_max(lengths), 0)
    letters = tf.io.decode_raw(text, tf.uint8, fixed_length=longest + 1)[..., :-1]
    ids = tf.gather(np.frombuffer(_ID_OF_LETTER, np.uint8).astype(np.int32), tf.cast(letters, tf.int32))
    ids *= tf.sequence_mask(lengths, longest, tf.int32)
    check = tf.debugging.assert_less(ids, _INVALID, "The text holds a letter that is not a base.")
    with tf.control_dependencies([check]):
        return tf.cast(tf.minimum(ids, _N), tf.uint8)


def decode(ids: Any) -> Any:
    """Base ids to text, without the padding.

    `[length]` gives a str and `[count, length]` a list of them. Inside a TensorFlow graph the result is a
    string tensor.
    """
    if is_tensor(ids) and not hasattr(ids, "numpy"):
        xp = backend_of(ids)
        return xp.tf.strings.reduce_join(xp.take(["", *_BASES], ids), axis=-1)
    ids = _as_ids(np.asarray(ids))
    if ids.ndim > 1:
        return [decode(row) for row in ids]
    return np.frombuffer(b"-ACGTN", np.uint8)[ids[ids != 0]].tobytes().decode()


def _as_ids(ids: Any, highest: int = _N) -> Any:
    if is_tensor(ids):
        return ids
    ids = np.asarray(ids)
    if not ids.size:
        return ids if ids.dtype.kind in "iu" else ids.astype(np.uint8)
    if ids.dtype.kind not in "iu":
        raise UsageError(f"Ids are integers, not {ids.dtype}. Encode text first; a one-hot array is not ids.")
    if ids.min() < 0 or ids.max() > highest:
        raise DataError(f"These ids run from {ids.min()} to {ids.max()}, and valid ones from 0 to {highest}.")
    return ids


def one_hot(ids: Any, order: str = "ACGT", *, dtype: Any = "float32", n_value: float = 0.0) -> Any:
    """Base ids `[...]` to `[..., channels]`. Padding is all zeros, and N is `n_value` in every channel.

    An `order` that names N, such as ACGTN, gives it a channel of its own.
    """
    xp, ids = backend_of(ids), _as_ids(ids)
    channels = _channel_ids(order)
    table = np.zeros((_N + 1, len(channels)), np.float32)
    table[_N] = 0.0 if _N in channels else n_value
    table[channels, range(len(channels))] = 1.0
    return xp.take(xp.cast(table, dtype), ids)


def reverse_complement(ids: Any, lengths: Any = None) -> Any:
    """The other strand of `[length]` or `[rows, length]` base ids. Padding stays on the right.

    Without `lengths`, a row is as long as it has ids other than 0.
    """
    xp, ids = backend_of(ids), _as_ids(ids)
    if len(ids.shape) == 1:
        return reverse_complement(ids[None], None if lengths is None else xp.array(lengths)[None])[0]
    if lengths is None:
        lengths = xp.tf.math.count_nonzero(ids, axis=1) if is_tensor(ids) else np.count_nonzero(ids, axis=1)
    positions = xp.arange(xp.size(ids, 1))[None]
    mirrored = xp.cast(lengths, "int32")[:, None] - 1 - positions
    reverse = xp.take_in_rows(ids, xp.where(mirrored >= 0, mirrored, positions))
    return xp.take(xp.cast(_COMPLEMENT, ids.dtype), reverse)


class KmerEncoder:
    """Chunks of `k` bases that do not overlap, numbered as Tensor2Tensor numbers them.

    Id 0 is padding and 1 ends a sequence; `encode` adds neither. The parts between delimiters are chunked
    apart. For batches, see `datapipe.transforms.Kmers`.
    """

    _LETTERS = "ACGNT"  # in ASCII order, which is the order of the tokens
    _RANK_OF_BASE = np.array([0, 0, 1, 2, 4, 3], np.int32)

    def __init__(self, k: int, delimiter: str | None = None) -> None:
        self.k = check_int("k", k)
        if k > 13:
            raise UsageError(f"k={k} has more tokens than int32 can number. Use a k of at most 13.")
        if delimiter is not None and (not delimiter or set(delimiter.upper()) & set("ACGTUN")):
            raise UsageError(f"The delimiter {delimiter!r} must be text without bases, such as ','.")
        self.delimiter = delimiter
        # Sorted, the tokens are a walk of a five-way tree; these are its subtrees' sizes at each depth.
        self._subtrees = [(5 ** (k - depth) - 1) // 4 for depth in range(k)]
        self.vocab_size = 2 + 5 * self._subtrees[0] + (delimiter is not None)
        self._delimiter_id = self.vocab_size
        if delimiter is not None:
            self._delimiter_id = 2 + self._subtrees[0] * sum(letter < delimiter for letter in self._LETTERS)

    def encode(self, text: str | bytes) -> np.ndarray:
        """Text to int32 token ids."""
        text = text.decode("latin-1") if isinstance(text, bytes) else text
        pieces = []
        for part in [text] if self.delimiter is None else text.split(self.delimiter):
            pieces += [self._tokens(encode(part)[None])[0], np.array([self._delimiter_id], np.int32)]
        return np.concatenate(pieces[:-1])

    def _tokens(self, ids: Any) -> Any:
        """Padded base ids `[rows, length]` to padded token ids `[rows, ceil(length / k)]`."""
        xp = backend_of(ids)
        ids = xp.pad(xp.cast(ids, "int32"), [[0, 0], [0, -xp.size(ids, 1) % self.k]])
        tokens = xp.cast(ids[:, :: self.k] > 0, "int32")
        for depth, subtree in enumerate(self._subtrees):
            steps = self._RANK_OF_BASE * subtree + 1
            steps[0] = 0
            tokens = tokens + xp.take(steps, ids[:, depth :: self.k])
        return tokens + xp.cast(tokens >= self._delimiter_id, "int32")

    def decode(self, ids: Any) -> str:
        """Token ids to text, without padding and end marks."""
        ids = _as_ids(np.asarray(ids), self.vocab_size - 1).reshape(-1)
        ids = ids[ids > 1].astype(np.int64)
        remaining = ids - 1 - (ids > self._delimiter_id)
        letters = np.zeros((len(ids), self.k), np.uint8)
        for depth, subtree in enumerate(self._subtrees):
            rank, below = np.divmod(remaining - 1, subtree)
            alive = remaining > 0
            letters[alive, depth] = np.frombuffer(self._LETTERS.encode(), np.uint8)[rank[alive] % 5]
            remaining = below * alive
        letters[ids == self._delimiter_id] = [1] + [0] * (self.k - 1)
        return letters[letters != 0].tobytes().decode().replace("\x01", self.delimiter or "")
