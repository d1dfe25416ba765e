"""Groups: the records that have equal values of one field. A group's key is that value's stored bytes."""

from collections.abc import Iterable, Sequence

import numpy as np

from datapipe import dna
from datapipe._core.hashing import derive, digest, scramble
from datapipe._core.ragged import Column, Ragged
from datapipe.format.schema import Field
from datapipe.sources.path_patterns import natural_key

_MOST_LISTED = 30


def group_keys(column: Column) -> list[bytes]:
    """The key of each record. Numbers that are equal have one key, and so has every NaN."""
    if not len(column):
        return []
    if not isinstance(column, Ragged):
        column = Ragged.of_matrix(column.reshape(len(column), -1))
    values = column.values
    if values.dtype.kind in "fc":
        values = np.where(
            np.isnan(values), values.dtype.type(np.nan), values + values.dtype.type(0)
        )  # no -0.0
    return Ragged(values, column.offsets).byte_rows()


def group_name(field: Field, key: bytes) -> str:
    """The value as a user would write it. A category has its name."""
    if field.kind == "text":
        return key.decode(errors="surrogateescape")
    values = np.frombuffer(key, field.dtype)
    if field.kind == "dna":
        return str(dna.decode(values))
    if field.alphabet:
        return "".join(field.alphabet[letter - 1] for letter in values.tolist())
    categories = {code: name for name, code in field.enum or ()}
    return " ".join(categories.get(value) or _number(value) for value in values)


def _number(value: np.generic) -> str:
    return str(value).removesuffix(".0")  # MATLAB and pandas keep whole numbers as floats


def listed(names: Iterable[str]) -> str:
    """Names in natural order, or the first of many."""
    ordered = sorted(names, key=natural_key)
    text = ", ".join(ordered[:_MOST_LISTED])
    if len(ordered) > _MOST_LISTED:
        text += f" and {len(ordered) - _MOST_LISTED:,} more"
    return text


def draws_for_records(origins: np.ndarray, seed: int) -> np.ndarray:
    """A uniform uint64 for each place in the inputs."""
    return scramble(origins, derive(seed, "holdout"))


def draws_for_groups(keys: Sequence[bytes], seed: int) -> np.ndarray:
    """A uniform uint64 for each key, which depends on nothing but the key and the seed."""
    digests = {key: digest(key) for key in set(keys)}
    return draws_for_records(np.array([digests[key] for key in keys], np.uint64), seed)
