"""Paths inside a file as fields write them: with wildcards, `{split}` and backslash escapes."""

import functools
import re

_TOKEN = re.compile(r"\\[\\,@*{]|\{split\}|\*\*|\[:, ?[0-9]+\]|.", re.DOTALL)
ANY_DEPTH = "**"

Key = tuple[str, ...]
"""What each wildcard of a pattern stands for."""


def escape(name: str) -> str:
    return re.sub(r"([\\,@*{])", r"\\\1", name)


def unescape(text: str) -> str:
    return re.sub(r"\\([\\,@*{])", r"\1", text)


def split_at(text: str, *separators: str) -> list[str]:
    """Splits where a separator is not escaped. The parts stay escaped."""
    parts = [""]
    for token in _TOKEN.findall(text):
        if token in separators:
            parts.append("")
        else:
            parts[-1] += token
    return parts


@functools.lru_cache(maxsize=1024)
def literals(pattern: str) -> tuple[str, ...]:
    """What stands around the wildcards."""
    return tuple(map(unescape, split_at(pattern, "*", ANY_DEPTH)))


def count_wildcards(pattern: str) -> int:
    return len(literals(pattern)) - 1


def fill(pattern: str, key: Key) -> str:
    """The real path for a key. A pattern with fewer wildcards uses the key's first parts."""
    first, *rest = literals(pattern)
    return first + "".join(text + literal for text, literal in zip(key, rest))


def stem(pattern: str) -> str:
    """The pattern up to the end of its last part with a wildcard."""
    parts = pattern.split("/")
    last = max(number for number, part in enumerate(parts) if count_wildcards(part))
    return "/".join(parts[: last + 1])


def expression_of(pattern: str) -> re.Pattern[str]:
    """Matches real paths, with a group for each wildcard."""
    return re.compile("([^/]*)".join(map(re.escape, literals(pattern))))


def natural_key(name: str) -> tuple[list[tuple[str, int]], str]:
    """Sorts `2` before `10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,100})", name)], name
