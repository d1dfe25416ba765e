"""Dataclasses as JSON, and back by their type annotations.

Working files lie in the output folder, which others may be able to write to, so they are not pickles. A class
with `to_json` and `from_json` keeps its own form.
"""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

Value = TypeVar("Value")

_annotations_of = functools.cache(typing.get_type_hints)


def encode(value: object) -> bytes:
    return json.dumps(value, default=_as_plain).encode()


def decode(kind: type[Value], data: bytes) -> Value:
    """Raises ValueError, TypeError, LookupError or AttributeError if the data is not of that kind."""
    return _as_typed(kind, json.loads(data))


def _as_plain(value: Any) -> object:
    if hasattr(value, "to_json"):
        return value.to_json()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _as_typed(kind: Any, plain: Any) -> Any:
    if plain is None or kind in (int, float, str, bool, object):
        return plain
    if hasattr(kind, "from_json"):
        return kind.from_json(plain)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        annotations = _annotations_of(kind)
        return kind(**{name: _as_typed(annotations[name], item) for name, item in plain.items()})
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container is types.UnionType:  # always `X | None`
        return _as_typed(inner[0], plain)
    if container is list:
        return [_as_typed(inner[0], item) for item in plain]
    if container is tuple:
        return tuple(map(_as_typed, inner, plain))
    if container is dict:
        return {key: _as_typed(inner[1], item) for key, item in plain.items()}
    raise TypeError(f"{kind} has no JSON form")
