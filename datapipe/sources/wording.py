"""Words for messages."""

from datapipe._core.notices import shell_command


def counted(count: int, noun: str) -> str:
    """Such as `1 record` or `2,048 records`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def field_flags(*fields: str) -> str:
    """The `-f` of each field, quoted for a shell."""
    return shell_command(word for text in fields for word in ("-f", text))
