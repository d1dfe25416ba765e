"""Words for messages."""

from datapipe._core.notices import shell_command


def counted(count: int, noun: str) -> str:
    """Such as `1 record` or `2,048 records`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: list[str], most: int) -> str:
    """Such as `a, b and 7 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def field_flags(*fields: str) -> str:
    """The `-f` of each field, quoted for a shell."""
    return shell_command(word for text in fields for word in ("-f", text))
