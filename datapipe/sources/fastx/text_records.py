"""What the FASTA and FASTQ parsers share.

The parsers are ours because the usual libraries refuse blank lines, wrapped FASTQ and byte-order marks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

SPACE = b" \t\n\v\f"
_NO_BREAK_SPACE = "\u00a0".encode()


@dataclass
class TextRecords:
    """Neighbouring records of a file.

    Attributes:
        names: each header line, without its first character.
        sequences: without line ends and spaces.
        qualities: likewise. FASTA has none.
        lines: the number of each header line.
        oversize: the size of each record that is too large to hold, by its place here. Its sequence is empty.
    """

    names: list[bytes] = field(default_factory=list)
    sequences: list[bytes] = field(default_factory=list)
    qualities: list[bytes] = field(default_factory=list)
    lines: Sequence[int] = ()
    oversize: dict[int, int] = field(default_factory=dict)


def without_spaces(text: bytes) -> bytes:
    if not text.isascii():
        text = text.replace(_NO_BREAK_SPACE, b"")
    return text.translate(None, SPACE)


def first_word(name: bytes) -> bytes:
    words = name.split(maxsplit=1)
    return words[0] if words else b""


def fragment_of(name: bytes) -> bytes:
    """What the two mates of a pair have in common: a name's first word, without `/1` or `/2`."""
    word = first_word(name)
    return word[:-2] if word.endswith((b"/1", b"/2")) else word
