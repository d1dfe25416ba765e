"""Dataclasses as JSON, and back by their type annotations.

Stored files lie where others may be able to write, so they are never pickles. Numbers and texts are taken as they
come: a class that needs them checked does so in `__post_init__`.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")

NOT_STORED = {"stored": False}
"""The `metadata` of a field that is left out, and so has its default when it is read."""

_PLAIN = (int, float, str, bool, type(None), object, Any)
_annotations_of = functools.cache(typing.get_type_hints)


def encode(value: object) -> bytes:
    return json.dumps(to_plain(value)).encode()


def decode(kind: type[Value], data: bytes) -> Value:
    return from_plain(kind, json.loads(data))


def to_plain(value: Any) -> Any:
    """The value as dicts, lists, numbers and texts. Bytes become hexadecimal digits."""
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        stored = [field.name for field in dataclasses.fields(value) if field.metadata != NOT_STORED]
        return {name: to_plain(getattr(value, name)) for name in stored}
    return value


def from_plain(kind: type[Value], plain: Any) -> Value:
    """The reverse of `to_plain`. Raises ValueError, TypeError, LookupError or AttributeError for another form."""
    return _typed(kind, plain)


def _typed(kind: Any, plain: Any) -> Any:
    if kind in _PLAIN:
        return plain
    if kind is bytes:
        return bytes.fromhex(plain)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        annotations = _annotations_of(kind)
        if unknown := plain.keys() - annotations.keys():
            raise ValueError(f"a {kind.__name__} has no {min(unknown)}")
        return kind(**{name: _typed(annotations[name], item) for name, item in plain.items()})
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):  # `X | None`, or one of plain kinds
        return None if plain is None else _typed(inner[0], plain)
    if container in (dict, Mapping):
        return {_key(inner[0], key): _typed(inner[1], item) for key, item in plain.items()}
    if container not in (list, Sequence, tuple) or not isinstance(plain, list | tuple):
        raise TypeError(f"{plain!r:.40} is no {kind}")
    if container is tuple and inner[-1] is not Ellipsis:
        return tuple(_typed(*pair) for pair in zip(inner, plain, strict=True))
    items = [_typed(inner[0], item) for item in plain]
    return tuple(items) if container is tuple else items


def _key(kind: Any, key: Any) -> Any:
    return int(key) if kind is int else _typed(kind, key)  # JSON's keys are texts
