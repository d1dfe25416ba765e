"""The column of a text field, which can be compared with `str` and with `bytes`."""

import functools
from collections.abc import Sequence

import numpy as np


def text_column(rows: Sequence[bytes]) -> np.ndarray:
    """An object array. Equal values share one object."""
    decode = functools.cache(lambda row: Text(row, errors="surrogateescape"))
    return np.fromiter(map(decode, rows), object, len(rows))


class Text(str):
    """A `str` that also equals the stored bytes, which `bytes(text)` gives back even if they are not UTF-8.

    Users write "chr8", and batches hold b"chr8". With either plain type, `column != value` would be true of every
    record for the other, in silence.
    """

    __slots__ = ()
    __hash__ = str.__hash__  # for ASCII, it is also that of the bytes

    def __bytes__(self) -> bytes:
        return self.encode(errors="surrogateescape")

    def __eq__(self, other: object) -> bool:
        return bytes(self) == other if isinstance(other, bytes) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return bytes(self) != other if isinstance(other, bytes) else str.__ne__(self, other)
