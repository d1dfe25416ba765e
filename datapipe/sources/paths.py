"""From the inputs that a user names to files."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError, UsageError
from datapipe.sources.syntax import natural_key
from datapipe.storage import ObjectStore, is_remote, locate, store_for

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MOST_SHOWN_INPUTS = 20
_MOST_CHECKED_URLS = 8
_GLOB_TOKEN = re.compile(r"\*\*/|\*\*|\[!?\]?[^\]/]*\]|.", re.DOTALL)
_GLOB_EXPRESSIONS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def as_list(value: Inputs | None) -> list[str]:
    """One name or several, as a list."""
    if value is None:
        return []
    items = [value] if isinstance(value, str | os.PathLike) else value
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def input_patterns(inputs: Inputs) -> list[str]:
    """Like `as_list`, but records are refused, of which only the first is taken from an iterator."""
    if isinstance(inputs, str | os.PathLike):
        return as_list(inputs)
    patterns = []
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, Mapping)
    for item in inputs if is_list else [inputs]:
        if not isinstance(item, str | os.PathLike):
            raise UsageError(
                f"Inputs are the paths of files, not values of the type {type(item).__name__}. To store records "
                "or arrays that you have in Python, use datapipe.write."
            )
        patterns.append(os.fspath(item))
    return patterns


def expand(patterns: Sequence[str]) -> list[str]:
    """Files in the order given, each glob's in natural order. A file's own name wins over a glob."""
    located = [locate(pattern) for pattern in patterns]
    paths = []
    for pattern in located:
        # Whoever opens one of many remote names finds out soon enough if it is missing.
        is_trusted = len(located) > _MOST_CHECKED_URLS and is_remote(pattern) and not glob.has_magic(pattern)
        paths += [pattern] if is_trusted else _matches(pattern)
    seen: set[str] = set()
    for path in paths:
        real = path if is_remote(path) else os.path.realpath(path)
        if real in seen:
            raise UsageError(
                f"{path} is among the inputs twice, which would repeat its records. Name it once."
            )
        seen.add(real)
    return paths


def does_not_exist(path: str) -> DataError:
    folder, name = posixpath.split(path)
    hint = did_you_mean(name, store_for(path).names(folder))
    return DataError(f"{path} does not exist.{hint or ' Check the path.'}")


def _matches(pattern: str) -> list[str]:
    store = store_for(pattern)
    if not is_remote(pattern) and os.path.isdir(pattern):
        raise DataError(f"{pattern} is a folder. Name the files in it, such as '{pattern}/*.h5'.")
    if store.stat(pattern):
        return [pattern]
    if not glob.has_magic(pattern):
        raise does_not_exist(pattern)
    if isinstance(store, ObjectStore):
        paths = _glob_remote(store, pattern)
    else:
        paths = [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]
    if not paths:
        raise DataError(f"No file matches {pattern}. Check the pattern.")
    return sorted(paths, key=natural_key)


def _glob_remote(store: ObjectStore, pattern: str) -> list[str]:
    """One listing under the literal prefix. As on a disk, a wildcard matches no name that begins with a dot."""
    prefix = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
    folder = prefix.rpartition("/")[0] + "/"
    rest = pattern.removeprefix(folder)
    expression = re.compile("".join(map(_glob_expression, _GLOB_TOKEN.findall(rest))), re.DOTALL)
    dotted = [part for part in rest.split("/") if part.startswith(".")]
    found = []
    for path in store.files(prefix, recursive="/" in rest or "**" in rest):
        name = path.removeprefix(folder)
        hidden = [part for part in name.split("/") if part.startswith(".")]
        is_wanted = all(any(fnmatch.fnmatchcase(part, named) for named in dotted) for part in hidden)
        if is_wanted and expression.fullmatch(name):
            found.append(path)
    return found


def _glob_expression(token: str) -> str:
    if len(token) > 2 and token.startswith("["):
        return fnmatch.translate(token).removesuffix(r"\Z").removesuffix(r"\z")
    return _GLOB_EXPRESSIONS.get(token, re.escape(token))


def gen_command(inputs: Sequence[str], output: str) -> list[str]:
    """The start of a command to suggest. No name in it can be taken for a flag."""
    names = [f"./{name}" if name.startswith("-") else name for name in (*inputs, output)]
    shown = names[:-1] if len(inputs) <= _MOST_SHOWN_INPUTS else ["INPUTS..."]
    return ["datapipe-gen", *shown, "-o", names[-1]]
