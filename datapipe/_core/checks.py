"""Checks of arguments that several modules share."""

import difflib
import operator
from collections.abc import Iterable
from typing import Any

from datapipe.errors import UsageError


def check_int(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises unless it is a whole number of at least `minimum`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return number


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice closest to `word`, with a leading space, or ''."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
