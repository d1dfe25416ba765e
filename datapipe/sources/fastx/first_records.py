"""What the start of a FASTA or FASTQ file tells: its format, its kind of sequence and its qualities."""

import contextlib
import enum
import re
import string
from dataclasses import dataclass

import numpy as np

from datapipe.errors import DataError
from datapipe.format.schema import MAX_RECORD_BYTES
from datapipe.sources.fastx.fasta_parser import parse_fasta
from datapipe.sources.fastx.fastq_parser import parse_fastq
from datapipe.sources.fastx.text_records import TextRecords
from datapipe.sources.text import text_blocks

_BLOCK_BYTES, _MOST_BLOCKS = 30 << 10, 4
_JUDGED_RECORDS, _JUDGED_LETTERS = 100, 10_000
_LETTERS = string.ascii_uppercase.encode()
_SAM = re.compile(rb"@(HD|SQ|RG|PG)\t")
_PIR = re.compile(rb">(P1|F1|DL|DC|RL|RC|D1|N1|N3|XX);")
_FIRST_LINE = re.compile(rb"^[ \t]*([^\s;#].*)", re.MULTILINE)


class SequenceKind(enum.Enum):
    DNA = enum.auto()
    PROTEIN = enum.auto()
    DNA_OR_PROTEIN = enum.auto()
    DIGITS = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class FirstRecords:
    """`format` is "FASTA" or "FASTQ". The last of the `records` may be cut short."""

    format: str
    records: TextRecords
    is_empty: bool = False

    @property
    def sequence_kind(self) -> SequenceKind:
        if self.format == "FASTQ":
            return SequenceKind.DNA
        text = b"".join(self.records.sequences[:_JUDGED_RECORDS]).upper()
        # Gaps, stops and masks say nothing either way.
        text = text.translate(None, b"-.*X")[:_JUDGED_LETTERS]
        digits = len(text) - len(text.translate(None, string.digits.encode()))
        not_letters, not_bases = len(text.translate(None, _LETTERS)), len(text.translate(None, b"ACGTUN"))
        if 2 * digits > len(text):
            return SequenceKind.DIGITS
        if 5 * not_letters > len(text):
            return SequenceKind.OTHER
        if 3 * not_bases > len(text):
            return SequenceKind.PROTEIN
        rarest_base = min(text.replace(b"U", b"T").count(base) for base in b"ACGT")
        if 10 * (not_bases - not_letters) > len(text) and 20 * rarest_base < len(text):
            return SequenceKind.DNA_OR_PROTEIN
        return SequenceKind.DNA


def looks_like_phred64(records: TextRecords) -> bool:
    """No quality is below ';', and many are above 'K'. Unlike in PacBio's Phred+33, few are near '~'."""
    codes = np.frombuffer(b"".join(records.qualities), np.uint8)
    if not len(codes) or codes.min() < ord(";"):
        return False
    return bool((codes > ord("K")).mean() > 0.1 and (codes > ord("n")).mean() < 0.3)


def first_records(path: str) -> FirstRecords | None:
    """None if the file is neither FASTA nor FASTQ. It reads a bounded part, however long the first record is."""
    with contextlib.closing(text_blocks(path, _BLOCK_BYTES)) as blocks:
        head = [block for _, block in zip(range(_MOST_BLOCKS), blocks)]
    text = b"".join(head)
    if len(head) < _MOST_BLOCKS and not text.strip():
        return FirstRecords("FASTQ", TextRecords(), is_empty=True)  # it has every part that FASTA has
    first = _FIRST_LINE.search(text)
    if first is None or not first[1].startswith((b">", b"@")):
        return None
    if _SAM.match(first[1]):
        raise DataError(f"{path} is SAM. Convert it first: samtools fastq FILE > reads.fq")
    if _PIR.match(first[1]):
        raise DataError(
            f"{path} is PIR, in which a line of description follows each header. Remove those lines first: "
            "sed '/^>/{n;d}' FILE > sequences.fa"
        )
    if first[1].startswith(b">"):
        return FirstRecords("FASTA", _joined(list(parse_fasta([text], MAX_RECORD_BYTES, path))))
    found = []
    with contextlib.suppress(
        DataError
    ):  # its last record is cut here, and reading it will name any other fault
        for records in parse_fastq([text], MAX_RECORD_BYTES, path):
            found.append(records)
    return FirstRecords("FASTQ", _joined(found))


def _joined(parts: list[TextRecords]) -> TextRecords:
    joined = TextRecords()
    for part in parts:
        joined.names += part.names
        joined.sequences += part.sequences
        joined.qualities += part.qualities
    return joined
