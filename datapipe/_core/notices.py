"""Telling the user: a conversion's notices, warnings, and text from users' files made safe to print and to paste.

Any code of a conversion may `say` or `notify`, and whoever began it listens with `reporting`. This is not `logging`,
so that a program's logging settings cannot hide a notice, and conversions in several threads do not mix theirs.
"""

import contextlib
import inspect
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

# Control characters but tab and line end, and those that turn the direction of the text around.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udc9f\u202a-\u202e\u2066-\u2069]")


_listener: ContextVar[tuple[Callable[[str], None], list[str]] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def reporting(show: Callable[[str], None] = lambda line: None) -> Iterator[list[str]]:
    """Passes each line that this thread says to `show`, and gives the list in which the notices collect."""
    notices: list[str] = []
    token = _listener.set((show, notices))
    try:
        yield notices
    finally:
        _listener.reset(token)


def say(line: str) -> None:
    """Tells what a job is doing. Outside `reporting`, as when a source is opened again to verify it, nobody hears."""
    if listener := _listener.get():
        show, _ = listener
        show(line)


def notify(line: str) -> None:
    """Says something of the inputs, which the summary keeps too."""
    if listener := _listener.get():
        show, notices = listener
        notices.append(line)
        show(line)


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


def counted(count: int, noun: str) -> str:
    """Such as `1 record` or `2,048 records`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[str], most: int = 8) -> str:
    """Such as `a, b and 7 more`."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
