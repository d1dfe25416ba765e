"""The errors that datapipe raises on purpose. Each message names the place, the cause and the remedy."""

__all__ = ["DataError", "DatapipeError", "UsageError"]


class DatapipeError(Exception):
    """Any failure that datapipe can explain. Commands print the message without a traceback."""


class DataError(DatapipeError, ValueError):
    """A problem with a source file or a stored dataset. Commands exit with 1."""


class UsageError(DatapipeError, ValueError):
    """A wrong call: an argument, a flag or a combination of them. Commands exit with 2."""
