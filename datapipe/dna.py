"""Bases and tokens, for NumPy arrays and for tensors inside `tf.data`.

Base ids are 0 padding, 1 A, 2 C, 3 G, 4 T and 5 N. A function that gets a tensor gives a tensor.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe._core.arrays import Array, backend_of, is_tensor
from datapipe._core.base_ids import (
    BASES,
    ID_OF_LETTER,
    INVALID,
    KmerNumbers,
    N,
    complement,
    one_hot_table,
)
from datapipe._core.checks import check_int
from datapipe.errors import DataError, UsageError

__all__ = ["KmerEncoder", "decode", "encode", "one_hot", "reverse_complement"]

_LARGEST_K = 13  # the tokens of a larger one do not fit int32


def encode(text: str | bytes | Sequence[str | bytes] | Array) -> Array:
    """Text to uint8 base ids. Case is ignored, U is T, and other IUPAC codes are N.

    Args:
        text: one string, which gives `[length]`; or a list or tensor of strings, which gives
            `[count, longest]`, padded with 0.

    Example:
        >>> encode(["ACGT", "nu"]).tolist()
        [[1, 2, 3, 4], [5, 4, 0, 0]]
    """
    if is_tensor(text):
        return _encode_tensor(text)
    if isinstance(text, str | bytes):
        return _encode_string(text)
    rows = [encode(item) for item in text]
    ids = np.zeros((len(rows), max(map(len, rows), default=0)), np.uint8)
    for padded, row in zip(ids, rows):
        padded[: len(row)] = row
    return ids


def _encode_string(text: str | bytes) -> np.ndarray:
    letters = text.encode("ascii", "replace") if isinstance(text, str) else text
    translated = letters.translate(ID_OF_LETTER)
    at = translated.find(INVALID)
    if at >= 0:
        raise DataError(f"{text[at : at + 1]!r} at position {at} is not a base or an IUPAC code.")
    return np.minimum(np.frombuffer(translated, np.uint8), np.uint8(N))


def _encode_tensor(text: Array) -> Array:
    tf = backend_of(text).tf
    lengths = tf.strings.length(text)
    longest = tf.maximum(tf.reduce_max(lengths), 0)
    # `decode_raw` refuses a length of 0, so it is asked for one letter more.
    letters = tf.io.decode_raw(text, tf.uint8, fixed_length=longest + 1)[..., :-1]
    ids = tf.gather(np.frombuffer(ID_OF_LETTER, np.uint8).astype(np.int32), tf.cast(letters, tf.int32))
    ids *= tf.sequence_mask(lengths, longest, tf.int32)
    check = tf.debugging.assert_less(ids, INVALID, "The text holds a letter that is not a base.")
    with tf.control_dependencies([check]):
        return tf.cast(tf.minimum(ids, N), tf.uint8)


def decode(ids: Array) -> Any:
    """Base ids to text, without the padding.

    Args:
        ids: `[length]`, which gives a str, or `[count, length]`, which gives a list of them. Inside a
            TensorFlow graph the result is a string tensor.

    Example:
        >>> decode([[1, 2, 0], [5, 4, 3]])
        ['AC', 'NTG']
    """
    in_graph = is_tensor(ids) and not hasattr(ids, "numpy")
    if in_graph:
        xp = backend_of(ids)
        return xp.tf.strings.reduce_join(xp.take(["", *BASES], ids), axis=-1)
    ids = _checked_ids(np.asarray(ids))
    if ids.ndim > 1:
        return [decode(row) for row in ids]
    letters = np.frombuffer(BASES.encode(), np.uint8)
    return letters[ids[ids != 0] - 1].tobytes().decode()


def _checked_ids(ids: Array, highest: int = N) -> Array:
    if is_tensor(ids):
        return ids
    ids = np.asarray(ids)
    is_integer = ids.dtype.kind in "iu"
    if not ids.size:
        return ids if is_integer else ids.astype(np.uint8)
    if not is_integer:
        raise UsageError(f"Ids are integers, not {ids.dtype}. Encode text first; a one-hot array is not ids.")
    if ids.min() < 0 or ids.max() > highest:
        raise DataError(f"These ids run from {ids.min()} to {ids.max()}, and valid ones from 0 to {highest}.")
    return ids


def one_hot(ids: Array, order: str = "ACGT", *, dtype: Any = "float32", n_value: float = 0.0) -> Array:
    """Base ids `[...]` to one-hot rows `[..., channels]`. Padding is all zeros.

    Args:
        ids: integers from 0 to 5, of any shape.
        order: the base of each channel. An order that names N, such as ACGTN, gives N a fifth channel.
        dtype: of the result.
        n_value: what N has in every channel, if it has no channel of its own. 0 and 0.25 are usual.

    Example:
        >>> one_hot(encode("CN"), n_value=0.25).tolist()
        [[0.0, 1.0, 0.0, 0.0], [0.25, 0.25, 0.25, 0.25]]
    """
    xp = backend_of(ids)
    return xp.take(xp.cast(one_hot_table(order, n_value), dtype), _checked_ids(ids))


def reverse_complement(ids: Array, lengths: Array | None = None) -> Array:
    """The other strand. Padding stays on the right.

    Args:
        ids: base ids, `[length]` or `[rows, length]`.
        lengths: of each row. By default a row is as long as it has ids other than 0.

    Example:
        >>> decode(reverse_complement(encode(["AACG", "GT"])))
        ['CGTT', 'AC']
    """
    xp = backend_of(ids)
    ids = _checked_ids(ids)
    if len(ids.shape) == 1:
        row_lengths = None if lengths is None else xp.array(lengths)[None]
        return reverse_complement(ids[None], row_lengths)[0]
    if lengths is None:
        lengths = xp.count_nonzero(ids, axis=1)
    positions = xp.arange(xp.size(ids, 1))[None]
    mirrored = xp.cast(lengths, "int32")[:, None] - 1 - positions
    return complement(xp.take_in_rows(ids, xp.where(mirrored >= 0, mirrored, positions)))


class KmerEncoder:
    """Chunks of `k` bases that do not overlap, numbered as Tensor2Tensor numbers them.

    Token 0 is padding and 1 ends a sequence; `encode` adds neither. Then come all words of 1 to `k` letters of
    ACGTN in ASCII order. For batches, see `datapipe.transforms.Kmers`.

    Args:
        k: the bases in a chunk, from 1 to 13. The last chunk of a text may be shorter.
        delimiter: text without bases, such as ",", which gets a token. The parts between are chunked apart.

    Attributes:
        vocab_size: the number of tokens, for an embedding.

    Example:
        >>> KmerEncoder(2, delimiter=",").encode("ACG,TN").tolist()
        [5, 15, 2, 31]
    """

    def __init__(self, k: int, delimiter: str | None = None) -> None:
        self.k = check_int("k", k)
        if k > _LARGEST_K:
            raise UsageError(f"k={k} has more tokens than int32 can number. Use a k of at most {_LARGEST_K}.")
        if delimiter is not None and (not delimiter or set(delimiter.upper()) & set("ACGTUN")):
            raise UsageError(f"The delimiter {delimiter!r} must be text without bases, such as ','.")
        self.delimiter = delimiter
        self.vocab_size = self._numbers.count

    def __repr__(self) -> str:
        return f"KmerEncoder({self.k}, delimiter={self.delimiter!r})"

    @property
    def _numbers(self) -> KmerNumbers:
        return KmerNumbers(self.k, self.delimiter)

    def encode(self, text: str | bytes) -> np.ndarray:
        """Text to int32 tokens.

        Args:
            text: bases and delimiters.
        """
        if isinstance(text, bytes):
            text = text.decode("latin-1")
        numbers = self._numbers
        parts = [text] if self.delimiter is None else text.split(self.delimiter)
        pieces: list[np.ndarray] = []
        for part in parts:
            if pieces:
                pieces.append(np.array([numbers.delimiter_id], np.int32))
            pieces.append(numbers.tokens(encode(part)[None])[0])
        return np.concatenate(pieces)

    def decode(self, ids: Array) -> str:
        """Tokens to text, without padding and end marks.

        Args:
            ids: tokens from 0 to `vocab_size - 1`.
        """
        return self._numbers.text(_checked_ids(np.asarray(ids), self.vocab_size - 1).reshape(-1))
