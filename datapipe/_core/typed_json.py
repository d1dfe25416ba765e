"""Dataclasses as JSON, and back by their type annotations.

Stored files lie where others may be able to write, so they are never pickles. Numbers and texts are taken as they
come: a class that needs them checked does so in `__post_init__`.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

Value = TypeVar("Value")

NOT_STORED = {"stored": False}
"""The `metadata` of a field that is left out, and so has its default when it is read."""

_PLAIN = (int, float, str, bool, type(None))


def encode(value: object) -> bytes:
    return json.dumps(to_plain(value)).encode()


def decode(kind: type[Value], data: bytes) -> Value:
    return from_plain(kind, json.loads(data))


def to_plain(value: Any) -> Any:
    """The value as dicts, lists, numbers and texts. Bytes become hexadecimal digits."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {name: to_plain(getattr(value, name)) for name in _stored_names(cast(Hashable, type(value)))}
    return value


def from_plain(kind: type[Value], plain: Any) -> Value:
    """The reverse of `to_plain`. Raises ValueError, TypeError, LookupError or AttributeError for another form."""
    return _reader_of(cast(Hashable, kind))(plain)


@functools.cache
def _reader_of(kind: Any) -> Callable[[Any], Any]:
    """Annotations are looked into once, since a manifest may list many thousands of files."""
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind in (*_PLAIN, object, Any):
        return lambda plain: plain
    if kind is bytes:
        return bytes.fromhex
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        readers = {name: _reader_of(hints[name]) for name in _stored_names(kind)}
        return lambda plain: kind(**{name: readers[name](item) for name, item in _items(plain, readers)})
    if container in (types.UnionType, typing.Union):  # `X | None`, or one of plain kinds
        read = _reader_of(inner[0])
        return lambda plain: None if plain is None else read(plain)
    if container in (dict, Mapping):
        read_key = int if inner[0] is int else _reader_of(inner[0])  # JSON's keys are texts
        read = _reader_of(inner[1])
        return lambda plain: {read_key(key): read(item) for key, item in plain.items()}
    if container is tuple and inner[-1] is not Ellipsis:
        each = [_reader_of(part) for part in inner]
        return lambda plain: tuple(read(item) for read, item in zip(each, _listed(plain), strict=True))
    if container in (tuple, list, Sequence):
        read, collect = _reader_of(inner[0]), tuple if container is tuple else list
        return lambda plain: collect(map(read, _listed(plain)))
    raise TypeError(f"{kind} has no JSON form")


@functools.cache
def _stored_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.metadata != NOT_STORED]


def _items(plain: Any, known: Mapping[str, object]) -> Any:
    if unknown := plain.keys() - known.keys():
        raise ValueError(f"it has the unknown key {min(unknown)!r}")
    return plain.items()


def _listed(plain: Any) -> Sequence[Any]:
    if not isinstance(plain, list | tuple):  # a text would pass for a list of letters
        raise TypeError(f"{plain!r:.40} is not a list")
    return plain
