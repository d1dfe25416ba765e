"""Telling the user: warnings, and text from users' files made safe to print and to paste."""

import inspect
import re
import shlex
import warnings
from collections.abc import Iterable

# Control characters but tab and line end, and those that turn the direction of the text around.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udc9f\u202a-\u202e\u2066-\u2069]")


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "datapipe":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _escaped(match: re.Match[str]) -> str:
    return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))


def printable(text: str) -> str:
    """The text with `\\x1b` and the like in place of whatever a terminal would take as a command."""
    return _CONTROL.sub(_escaped, text)


def shell_command(words: Iterable[str]) -> str:
    """One printable line that gives these words when it is pasted into bash or zsh."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if printable(word) == word and "\n" not in word:
        return shlex.quote(word)
    plain = word.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
    return f"$'{printable(plain)}'"
