"""BED and narrowPeak files as people save them. Coordinates count from 0, and an end is exclusive."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from datapipe.errors import DataError
from datapipe.format.assembly import Assembly
from datapipe.storage import store_for
from datapipe.storage.streams import text_lines

_NARROW_PEAK_COLUMNS = 10
MAX_POSITION = 1 << 40
# R writes 100000 as 1e+05, and pandas as 100000.0. A spreadsheet's 1.23E+08 has lost digits, so it is refused.
_EXACT_FLOAT = re.compile(r"-?\d+\.0*|\d(\.\d+)?e\+\d\d")
_START_HEADINGS = ("start", "chromstart", "chrom_start", "begin", "v2")
_STRANDS = {"+": 1, "-": -1, ".": 0}
_OTHER_MINUS = ("-1", "\u2212", "\u2013", "minus", "rev", "reverse")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)|na|\.", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    """A column of words, as each row's place in `words`."""

    words: list[str]
    codes: np.ndarray

    def __getitem__(self, row: int) -> str:
        return self.words[self.codes[row]]

    def rows_of(self, word: str) -> np.ndarray:
        return np.flatnonzero(self.codes == (self.words.index(word) if word in self.words else -1))


@dataclass(frozen=True)
class Bed:
    """The intervals of a file, in its order.

    Attributes:
        summits: each summit's distance from its start, or -1 where a line has none.
        strands: 1 for plus, -1 for minus, and 0 where a line has none or they were not asked for.
        names: the fourth column, if it was asked for.
        lines: each interval's line in the file, from 1.
    """

    path: str
    chromosomes: Labels
    starts: np.ndarray
    ends: np.ndarray
    summits: np.ndarray
    strands: np.ndarray
    names: Labels
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def place(self, row: int) -> str:
        return f"{self.path} line {self.lines[row]}"

    def chromosome_numbers(self, assembly: Assembly) -> np.ndarray:
        """Each interval's chromosome in the genome, or -1. Raises if the two spell their names differently."""
        assembly.check_names(self.path, dict.fromkeys(self.chromosomes.words), is_bed=True)
        numbers = [assembly.numbers.get(name, -1) for name in self.chromosomes.words]
        return np.array(numbers, np.int64)[self.chromosomes.codes]

    def past_the_end(self, assembly: Assembly) -> np.ndarray:
        """The rows that start beyond the end of their chromosome."""
        numbers = self.chromosome_numbers(assembly)
        return np.flatnonzero((numbers >= 0) & (self.starts >= np.array(assembly.lengths)[numbers]))

    def describe_past_the_end(self, row: int, assembly: Assembly) -> str:
        name = self.chromosomes[row]
        return (
            f"{name}:{self.starts[row]}-{self.ends[row]} lies beyond the end of {name}, which has "
            f"{assembly.lengths[assembly.numbers[name]]:,} bases in {assembly.path}"
        )


def read_bed(
    path: str, *, with_names: bool = False, with_summits: bool = False, with_strands: bool = False
) -> Bed:
    """Reads a BED or narrowPeak file, whatever it is called."""
    chromosomes: dict[str, int] = {}
    names: dict[str, int] = {}
    numbers = array("q")
    for line, cells in _rows(path):
        try:
            start = _position(cells[1], "start", path, line)
            end = _position(cells[2], "end", path, line)
        except DataError:
            _refuse_other_formats(cells, path)
            raise
        if not 0 <= start <= end < MAX_POSITION:
            raise DataError(
                f"{path} line {line}: {start} to {end} is not an interval. A start is at least 0 and at most "
                "its end, on either strand: correct or remove the line."
            )
        if cells[0] not in chromosomes:
            if "\ufffd" in cells[0]:
                raise DataError(
                    f"{path} line {line}: the chromosome {cells[0][:40]!r} is not UTF-8. Save the file as UTF-8."
                )
            chromosomes[cells[0]] = len(chromosomes)
        summit, strand, name = -1, 0, 0
        if with_summits and _has_summit(cells):
            summit = _summit(cells[_NARROW_PEAK_COLUMNS - 1], end - start, path, line)
        if with_strands and len(cells) > 3:
            strand = _strand(cells, path, line)
        if with_names:
            name = names.setdefault(cells[3] if len(cells) > 3 else "", len(names))
        numbers.extend((chromosomes[cells[0]], start, end, summit, strand, name, line))
    codes, starts, ends, summits, strands, name_codes, lines = (
        np.frombuffer(numbers, np.int64).reshape(-1, 7).T
    )
    return Bed(
        path,
        Labels(list(chromosomes), codes),
        starts,
        ends,
        summits,
        strands,
        Labels(list(names), name_codes),
        lines,
    )


def is_bedgraph(path: str) -> bool:
    """Whether every interval has a number in its fourth and last column."""
    found = False
    for _, cells in _rows(path):
        if len(cells) != 4 or cells[3] == "." or not _NUMBER.fullmatch(cells[3]):
            return False
        found = True
    return found


def _refuse_other_formats(cells: list[str], path: str) -> None:
    """For a line that has no start and end where BED has them."""
    if len(cells) >= 5 and cells[1].isdigit() and re.fullmatch(r"[ACGTNacgtn]+", cells[3]):
        raise _other_format(path, "VCF") from None
    if len(cells) >= 8 and cells[3].isdigit() and cells[4].isdigit() and cells[6] in ("+", "-", ".", "?"):
        raise _other_format(path, "GTF or GFF") from None


def _other_format(path: str, kind: str) -> DataError:
    """Both formats count from 1."""
    columns = "$1, $2 - 1, $2 - 1 + length($4), $3" if kind == "VCF" else "$1, $4 - 1, $5, $3, 0, $7"
    return DataError(
        f"{path} is {kind}, and not BED. Convert the lines that you want, as with: "
        f"gzip -dcf OLD | awk -F '\\t' -v OFS='\\t' '!/^#/ && NF > 4 {{print {columns}}}' > NEW"
    )


def _has_summit(cells: list[str]) -> bool:
    """narrowPeak has ten columns, and tools such as IDR add more. So do BED12 and bedMethyl, with other contents."""
    if len(cells) <= _NARROW_PEAK_COLUMNS:
        return len(cells) == _NARROW_PEAK_COLUMNS
    is_thick_throughout = cells[6:8] == cells[1:3]
    blocks = [cell.rstrip(",").split(",") for cell in cells[10:12]]
    has_blocks = len(blocks) == 2 and blocks[1][0] == "0" and all(str(len(b)) == cells[9] for b in blocks)
    return not is_thick_throughout and not has_blocks and all(map(_NUMBER.fullmatch, cells[6:9]))


def _strand(cells: list[str], path: str, line: int) -> int:
    """A sixth column may also hold something else, which is no strand."""
    sixth = cells[5].lower() if len(cells) > 5 else ""
    if sixth in _STRANDS:
        return _STRANDS[sixth]
    if sixth in _OTHER_MINUS or "-" in cells[3:5]:
        raise DataError(
            f"{path} line {line} seems to be on the minus strand, which BED writes as '-' in the sixth column. "
            "Write the strands so, or pass --ignore-strand to store all windows forward."
        )
    return 0


def _rows(path: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that holds an interval."""
    for line, text in text_lines(path):
        text = text.replace('"', "").strip()
        if text.startswith("##fileformat=VCF"):
            raise _other_format(path, "VCF")
        if "\0" in text:
            raise DataError(
                f"{path} is not text, so it is not BED. Convert a bigBed file with bigBedToBed; a bigWig belongs in "
                "--tracks."
            )
        if not text or text[0] == "#":
            continue
        # Where tabs separate the cells, a name may hold spaces.
        cells = [cell.strip() for cell in text.split("\t")]
        if len(cells) < 3 or not (cells[1] and cells[2]) or " " in cells[0]:
            cells = text.split()
        if cells[0] in ("track", "browser") or _is_heading(cells):
            continue
        if len(cells) < 3:
            raise DataError(
                f"{path} line {line}: {text[:60]!r} is not a line of a BED file. Give a chromosome, a start "
                "and an end with tabs between them, or begin the line with '#'."
            )
        yield line, cells


def _is_heading(cells: list[str]) -> bool:
    return len(cells) >= 3 and not cells[2][0].isdigit() and cells[1].lower().startswith(_START_HEADINGS)


def whole_number(text: str) -> int | None:
    try:
        return int(text)
    except ValueError:
        return int(float(text)) if _EXACT_FLOAT.fullmatch(text) and float(text).is_integer() else None


def _position(text: str, what: str, path: str, line: int) -> int:
    if (number := whole_number(text)) is not None:
        return number
    raise DataError(
        f"{path} line {line}: the {what} {text[:30]!r} is not a whole number. Write it in plain digits, or "
        "begin the line with '#' if it is no interval."
    )


def _summit(text: str, length: int, path: str, line: int) -> int:
    remedy = "Correct it, or centre on the intervals by keeping the first columns only: cut -f 1-6."
    try:
        summit = -1 if text == "." else _position(text, "summit", path, line)
    except DataError:
        raise DataError(
            f"{path} line {line}: the summit {text[:30]!r} is not a whole number. {remedy}"
        ) from None
    if not -1 <= summit <= length:
        raise DataError(
            f"{path} line {line}: the summit {summit} is outside its peak of {length:,} bases. The tenth "
            f"column is the distance from the start, or -1. {remedy}"
        )
    return summit


class Intervals:
    """Intervals of a genome, which may overlap. `edges` has a row of start and end for each, by start."""

    def __init__(self, assembly: Assembly, edges: np.ndarray) -> None:
        self._assembly = assembly
        self._edges = edges
        self._starts = np.ascontiguousarray(edges[:, 0])
        self._furthest_end = np.maximum.accumulate(edges[:, 1])

    @classmethod
    def of_bed(cls, bed: Bed, assembly: Assembly, widen: int = 0) -> "Intervals":
        """The parts of a file's intervals that lie on the genome, after adding `widen` bases to each side."""
        numbers = bed.chromosome_numbers(assembly)
        known = numbers >= 0
        numbers = numbers[known, None]
        edges = np.stack([bed.starts[known] - widen, bed.ends[known] + widen], axis=1)
        edges = edges.clip(0, np.array(assembly.lengths)[numbers]) + assembly.offsets[numbers]
        edges = edges[edges[:, 0] < edges[:, 1]]
        return cls(assembly, edges[np.argsort(edges[:, 0], kind="stable")])

    @classmethod
    def load(cls, path: str, assembly: Assembly) -> "Intervals":
        return cls(assembly, np.frombuffer(store_for(path).read(path), "<i8").reshape(-1, 2))

    def save(self, path: str) -> None:
        store_for(path).write(path, self._edges.astype("<i8").tobytes())

    def within(self, chromosome: int, start: int, end: int) -> list[list[int]]:
        """The start and end of each interval's part in this locus, counted from `start`."""
        offset = int(self._assembly.offsets[chromosome])
        low = offset + max(start, 0)
        high = offset + min(end, self._assembly.lengths[chromosome])
        first = self._furthest_end.searchsorted(low, side="right")
        last = self._starts.searchsorted(high)
        if first >= last or low >= high:
            return []
        edges = self._edges[first:last]
        return (edges[edges[:, 1] > low].clip(low, high) - (offset + start)).tolist()

    def bases(self, chromosome: int, start: int, end: int) -> np.ndarray:
        """For each base of the locus, whether an interval holds it."""
        inside = np.zeros(end - start, bool)
        for low, high in self.within(chromosome, start, end):
            inside[low:high] = True
        return inside

    def bins(self, chromosome: int, start: int, end: int, width: int) -> np.ndarray:
        """For each bin of the locus, whether an interval marks it, by Baskerville's rule.

        An interval marks every bin that it touches, but for a first or last bin of which it reaches less
        than a tenth.
        """
        marked = np.zeros((end - start) // width, bool)
        for low, high in self.within(chromosome, start, end):
            first, stop = low // width, -(-high // width)
            if (first + 1) * width - low < 0.1 * width:
                first += 1
            if high - (stop - 1) * width < 0.1 * width:
                stop -= 1
            marked[first:stop] = True
        return marked
