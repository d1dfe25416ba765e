"""The sites of a VCF file as people save it, with or without a header. Only the first five columns are read.

htslib would refuse a file that lacks the `#CHROM` line or the later columns, and its records have no line numbers.
"""

import re
from array import array
from dataclasses import dataclass

import numpy as np

from datapipe._core.base_ids import ID_OF_LETTER, N
from datapipe._core.ragged import Ragged
from datapipe.errors import DataError
from datapipe.format.bed import MAX_POSITION, Labels, whole_number
from datapipe.storage.streams import text_lines

_HEADINGS = ["POS", "ID", "REF", "ALT"]
_CONTIG = re.compile(r"##contig=<(?=(?:.*,)?ID=([^,>]+))(?=(?:.*,)?length=(\d+))")
# An ambiguity code in REF is N, as it is in a stored genome.
_REF = re.compile(r"[ACGTNRYSWKMBDHV]+", re.IGNORECASE | re.ASCII)
_ALT = re.compile(r"[ACGTN]+", re.IGNORECASE | re.ASCII)
_SYMBOLIC = re.compile(r"<.*>|.*[\[\]].*|\.\w+|\w+\.")


@dataclass(frozen=True)
class Vcf:
    """The *sites* are the lines that have an alternative allele, in the file's order.

    Attributes:
        chromosomes, starts, ids, refs, lines: of each site. Starts count from 0, and lines from 1.
        rows: each site's place among the lines that are not header, from 0.
        alts, sites: for each alternative allele, its base ids and its site.
        contig_lengths: as the header gives them.
        placeholders: how many ALTs are `.` or `*`. The first says that there is no allele, and the second stands for
            a deletion that has a line of its own.
        faults: for each line that cannot be used, the cause and a remedy.
    """

    path: str
    chromosomes: Labels
    starts: np.ndarray
    ids: Ragged
    refs: Ragged
    lines: np.ndarray
    rows: np.ndarray
    alts: Ragged
    sites: np.ndarray
    contig_lengths: dict[str, int]
    placeholders: int
    faults: dict[int, str]


class _BadLine(Exception):
    pass


def read_vcf(path: str) -> Vcf:
    chromosomes: dict[str, int] = {}
    contig_lengths, faults = {}, {}
    numbers, sites = array("q"), array("q")
    ids, refs, alts = _Texts(), _Texts(), _Texts()
    row, placeholders = -1, 0
    had_more_columns, cut_line = False, None
    for line, text in text_lines(path):
        if "\0" in text:
            raise DataError(
                f"{path} is not text, so it is not VCF. Convert a BCF file with: bcftools view -G -Oz OLD > NEW"
            )
        cells = _cells(text)
        if not cells or cells[0].startswith("#") or cells[0].upper() == "CHROM":
            if contig := _CONTIG.search(text):
                contig_lengths[contig[1]] = int(contig[2])
            _check_heading(cells, path, line)
            continue
        row += 1
        cut_line = line if had_more_columns and len(cells) == 5 else None
        had_more_columns = len(cells) > 5
        try:
            position, alleles, left_out = _parse(cells, text)
        except _BadLine as error:
            faults[line] = str(error)
            continue
        placeholders += left_out
        if alleles:
            for allele in alleles:
                sites.append(len(refs.ends))
                alts.add(allele)
            numbers.extend((chromosomes.setdefault(cells[0], len(chromosomes)), position - 1, line, row))
            ids.add(cells[2])
            refs.add(cells[3])
    if cut_line:
        faults[cut_line] = (
            "this last line ends within ALT, and the one before it goes on, so the file may be cut short. Copy it "
            "again, or complete the line"
        )
    codes, starts, lines, rows = np.frombuffer(numbers, np.int64).reshape(-1, 4).T
    return Vcf(
        path,
        Labels(list(chromosomes), codes),
        starts,
        ids.as_text(),
        refs.as_bases(),
        lines,
        rows,
        alts.as_bases(),
        np.frombuffer(sites, np.int64),
        contig_lengths,
        placeholders,
        faults,
    )


def _cells(text: str) -> list[str]:
    """The first five, and then the rest of the line as one. Spreadsheets add quotes, and people type spaces."""
    cells = text.split("\t", 5)
    head = "".join(cells[:5])
    if len(cells) >= 5 and cells[0] and " " not in head and '"' not in head:
        return cells
    cells = [cell.strip(' "') for cell in cells]
    if len(cells) < 5 or not cells[0] or " " in cells[0] + cells[1] + cells[3]:
        return text.replace('"', "").split(None, 5)
    return cells


def _check_heading(cells: list[str], path: str, line: int) -> None:
    headings = [cell.upper() for cell in cells[:5]]
    if headings[:1] in (["#CHROM"], ["CHROM"]) and headings[1:] != _HEADINGS:
        raise DataError(
            f"{path} line {line} has the columns {' '.join(cells[:5])[:80]!r}. VCF begins with CHROM, POS, ID, REF "
            "and ALT: put the columns in that order, with tabs between them."
        )


def _parse(cells: list[str], text: str) -> tuple[int, list[str], int]:
    """The POS, the alternative alleles, and the number of placeholders."""
    if len(cells) < 5:
        raise _BadLine(
            f"{text[:60]!r} is not a line of a VCF file. Give CHROM, POS, ID, REF and ALT with tabs between them, or "
            "begin the line with '#'"
        )
    position = whole_number(cells[1])
    if position is None or not 0 < position < MAX_POSITION:
        raise _BadLine(
            f"the POS {cells[1][:30]!r} is not a position. Write it in plain digits, counting from 1"
        )
    listed = cells[4].split(",")
    alleles = [allele for allele in listed if allele not in (".", "*")]
    for allele in alleles:
        if not _ALT.fullmatch(allele):
            raise _BadLine(_why_no_bases("ALT", allele))
    if not _REF.fullmatch(cells[3]):
        raise _BadLine(_why_no_bases("REF", cells[3]))
    return position, alleles, len(listed) - len(alleles)


def _why_no_bases(column: str, allele: str) -> str:
    if _SYMBOLIC.fullmatch(allele):
        return (
            f"the {column} {allele[:40]!r} is a symbolic allele, which has no bases to put in. Spell them out"
        )
    if allele in ("", "-", "."):
        return (
            f"the {column} {allele!r} has no bases. In VCF both alleles of an insertion or deletion begin with the "
            "base before it: add that, and give its position"
        )
    return f"the {column} {allele[:40]!r} is not made of A, C, G, T and N. Write one allele in these letters"


class _Texts:
    """Collects a column without an object for each value."""

    def __init__(self) -> None:
        self._data = bytearray()
        self.ends = array("q")

    def add(self, text: str) -> None:
        self._data += text.encode()
        self.ends.append(len(self._data))

    def as_text(self) -> Ragged:
        return Ragged(np.frombuffer(self._data, np.uint8), np.append(0, np.frombuffer(self.ends, np.int64)))

    def as_bases(self) -> Ragged:
        ids = np.frombuffer(self._data.translate(ID_OF_LETTER), np.uint8)
        return Ragged(np.minimum(ids, N), self.as_text().offsets)
