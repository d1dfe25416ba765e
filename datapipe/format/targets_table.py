"""The table of tracks that Basenji, Baskerville and Borzoi use, usually called `targets.txt`."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from datapipe.errors import DataError

_COLUMNS = ("identifier", "file", "sum_stat", "scale", "clip", "clip_soft", "strand_pair", "description")
_STRAND_ENDINGS = (("+", "-"), ("fwd", "rev"), ("forward", "reverse"), ("plus", "minus"), ("pos", "neg"))
_NO_VALUE = ("", "na", "nan", "none")  # as pandas and R write an empty cell


@dataclass(frozen=True)
class TableRow:
    """One track of the table.

    Attributes:
        place: the file and the line, for messages.
        label: the row's name in the first column, by which `strand_pair` refers to it.
        cells: the text under each heading.
    """

    place: str
    label: str
    cells: Mapping[str, str]

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    @property
    def statistic(self) -> str:
        return self.text("sum_stat").lower().replace("avg", "mean")

    def number(self, column: str) -> float | None:
        """None if the cell is empty or the table has no such column."""
        text = self.text(column)
        if text.lower() in _NO_VALUE:
            return None
        try:
            return float(text)
        except ValueError:
            raise DataError(
                f"{self.place}: the {column} {text!r} is not a number. Write it like 0.3 or 384."
            ) from None


def parse_table(path: str, lines: Iterable[tuple[int, str]]) -> list[TableRow]:
    """The rows of a table, from its numbered lines. Blank lines and `#` comments are left out."""
    filled = [(number, line) for number, line in lines if line.strip(" \t\r\n,;") and line[:1] != "#"]
    if len(filled) < 2:
        raise DataError(f"{path} has no tracks. It needs a line of headings, and a line for each track.")
    heading_line = filled[0][1]
    delimiter, headings = _delimiter_of(heading_line), _headings(heading_line)
    if not set(headings) & set(_COLUMNS):
        raise DataError(
            f"{path} line {filled[0][0]} is not the heading of a table of tracks: it begins with "
            f"{heading_line[:40]!r}. Begin the file with the names of its columns, such as file and sum_stat."
        )
    if _lacks_label_heading(headings, _cells(filled[1][1], delimiter)):
        headings.insert(0, "")
    elif headings[0] in _COLUMNS and heading_line.endswith("\t"):
        headings.append("")  # the labels have been moved to the end
    rows = []
    for position, (number, line) in enumerate(filled[1:]):
        cells = _cells(line, delimiter)
        if len(cells) > len(headings) and headings[-1] != "description":
            raise DataError(
                f"{path} line {number} has {len(cells)} cells under {len(headings)} headings. Put one tab "
                "between cells."
            )
        if len(cells) > len(headings):
            cells[len(headings) - 1 :] = [delimiter.join(cells[len(headings) - 1 :])]
        spaced = [cell for heading, cell in zip(headings, cells) if " " in cell and heading != "description"]
        if spaced and delimiter == "\t" and len(line.split("\t")) < len(headings):
            raise DataError(
                f"{path} line {number} has {len(cells)} cells under {len(headings)} headings, and {spaced[0]!r} "
                "holds a space. Put one tab between cells, also before an empty one at the end."
            )
        label = str(position) if headings[0] in _COLUMNS else cells[0]
        rows.append(TableRow(f"{path} line {number}", label, dict(zip(headings, cells))))
    return rows


def is_heading(line: str) -> bool:
    """Whether a table of tracks may begin with this line."""
    headings = set(_headings(line[:1000]))
    is_of_bed = "=" in line or "start" in headings or any(map(str.isdigit, headings))
    return not is_of_bed and not headings.isdisjoint(("file", "sum_stat", "identifier"))


def _delimiter_of(heading_line: str) -> str:
    return next((mark for mark in "\t,;" if mark in heading_line), " ")


def _headings(line: str) -> list[str]:
    """A space may stand for an underscore, or have been typed for a tab."""
    headings = []
    for cell in _cells(line.lower(), _delimiter_of(line)):
        words = cell.split()
        is_several = len(words) > 1 and set(words) <= {*_COLUMNS, "index"}
        headings += words if is_several else [re.sub(r"[ .-]", "_", cell)]
    return headings


def _cells(line: str, delimiter: str) -> list[str]:
    text = line.strip() if delimiter == " " else line
    cells = [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _lacks_label_heading(headings: list[str], first_row: list[str]) -> bool:
    """R writes no heading above the row labels, and an editor may trim the tab that stands for it."""
    return headings[0] in _COLUMNS and len(first_row) > len(headings) and first_row[0].isdigit()


def strand_pairs_of(rows: Sequence[TableRow]) -> tuple[int, ...]:
    """The position of each track's partner. A track without one names itself.

    Baskerville takes `strand_pair` as a row's label in some places and as its position in others. The two
    differ in a subset of a table. Labels are used if they pair up, and positions otherwise.
    """
    by_label = {row.label: position for position, row in enumerate(rows)}
    by_position = {str(position): position for position in range(len(rows))}
    labelled, positional = _partners(rows, by_label), _partners(rows, by_position)
    for partners in (labelled, positional):
        if _first_unpaired(partners) is None:
            return tuple(partners)
    row = rows[_first_unpaired(labelled) or 0]
    raise DataError(
        f"{row.place}: the strand_pair {row.text('strand_pair')} is not a row that names this one in return. "
        f"Add the partner's row, or make the track unstranded by giving it its own label, {row.label}."
    )


def lookalike_strands(names: Sequence[str]) -> tuple[str, str] | None:
    """Two tracks that are named like the strands of one. Names are no proof, so nothing is paired by them."""
    by_lower_name = {name.lower(): name for name in names}
    for lower_name, name in by_lower_name.items():
        for forward, reverse in _STRAND_ENDINGS:
            before, found, after = lower_name.rpartition(forward)
            if found and not after[:1].isalpha() and before + reverse + after in by_lower_name:
                return name, by_lower_name[before + reverse + after]
    return None


def describe_scaling(
    statistic: str, scale: float, clip_soft: float | None, clip: float | None, is_borzoi: bool, width: int
) -> str:
    """A track's steps in their order, for `Field.scaling`. Settings that give the same units give the same text."""
    pooling, _, power = statistic.partition("_")
    if width == 1 and pooling != "peak":
        pooling = "sum"
    steps = [pooling]
    if power:
        steps.append("x^0.75" if is_borzoi else {"sqrt": "sqrt(1+x)-1"}.get(power, "(1+x)^0.75-1"))
    if clip_soft is not None:
        steps.append(f"{'Borzoi ' if is_borzoi else ''}soft clip {clip_soft:g}")
    if clip is not None:
        steps.append(f"clip {clip:g}")
    if scale != 1:
        is_linear = len(steps) == 1 and pooling != "peak"
        steps.insert(
            len(steps) if is_borzoi and not is_linear else 0, f"times {round(scale, 6) or scale:.7g}"
        )
    return ", ".join(steps)


def _partners(rows: Sequence[TableRow], positions: Mapping[str, int]) -> list[int]:
    """-1 for a partner that is not in the table."""
    partners = []
    for position, row in enumerate(rows):
        text = row.text("strand_pair").removesuffix(".0")
        partners.append(position if text.lower() in _NO_VALUE else positions.get(text, -1))
    return partners


def _first_unpaired(partners: list[int]) -> int | None:
    for position, partner in enumerate(partners):
        if partner < 0 or partners[partner] != position:
            return position
    return None
