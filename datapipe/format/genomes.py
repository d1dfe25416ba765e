"""What datasets say about a genome: the table of tracks, a Basenji folder's statistics, and the held-out places."""

import csv
import json
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datapipe._core.checks import check_int
from datapipe.errors import DataError
from datapipe.format.manifest import Manifest
from datapipe.storage import join, store_for

_COLUMNS = ("identifier", "file", "sum_stat", "scale", "clip", "clip_soft", "strand_pair", "description")
_STRAND_ENDINGS = (("+", "-"), ("fwd", "rev"), ("forward", "reverse"), ("plus", "minus"), ("pos", "neg"))
_NO_VALUE = ("", "na", "nan", "none")  # as pandas and R write an empty cell
STATISTICS = "statistics.json"
TARGETS = "targets.txt"
Stretch = tuple[str, int, int]
"""A chromosome's name, a start and an end."""
GenomeSettings = Mapping[str, Any]
"""The options that `datapipe genome` stored for one part of a dataset."""
_MARKED_CHROMOSOMES = 32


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


@dataclass(frozen=True)
class BasenjiLayout:
    """The shape of every record.

    Attributes:
        length: the bases of `sequence`.
        bins: the rows of `target`, each of which covers `bin` bases.
        one_hot: whether `sequence` is stored as `[length, 4]`, and not as a number for each base.
        tracks: the name of each track. It, `strand_pairs` and `scaling` are None unless `targets.txt` tells them.
    """

    length: int
    bin: int
    bins: int
    track_count: int
    one_hot: bool
    tracks: tuple[str, ...] | None = None
    strand_pairs: tuple[int, ...] | None = None
    scaling: tuple[str, ...] | None = None

    @property
    def crop(self) -> int:
        """The bases at each end of the sequence that the targets do not cover."""
        return (self.length - self.bins * self.bin) // 2


def read_layout(statistics_path: str) -> BasenjiLayout:
    """Reads a `statistics.json`, and the `targets.txt` beside it if there is one."""
    return with_tracks(read_statistics(statistics_path), join(posixpath.dirname(statistics_path), TARGETS))


def read_statistics(statistics_path: str) -> BasenjiLayout:
    try:
        statistics = json.loads(store_for(statistics_path).read(statistics_path))
        length = check_int("seq_length", statistics["seq_length"])
        bins = check_int("target_length", statistics["target_length"])
        track_count = check_int("num_targets", statistics["num_targets"])
        covered = length - 2 * statistics.get("crop_bp", 0)
        bin_width = check_int("pool_width", statistics.get("pool_width", covered // bins))
    except KeyError as error:
        raise DataError(
            f"{statistics_path} is not Basenji's statistics.json: it lacks {error}. Use the file that was "
            "written with the records."
        ) from None
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{statistics_path} is not Basenji's statistics.json ({str(error).rstrip('.')}). Copy it again."
        ) from None
    # Despite its name, seq_1hot is true where the bases are stored as numbers.
    return BasenjiLayout(length, bin_width, bins, track_count, not statistics.get("seq_1hot"))


def with_tracks(layout: BasenjiLayout, path: str) -> BasenjiLayout:
    """Adds what the table at `path` says, if it exists."""
    store = store_for(path)
    if not store.stat(path):
        return layout
    rows = parse_table(path, enumerate(store.read(path).decode("utf-8-sig", "replace").splitlines(), 1))
    if len(rows) != layout.track_count:
        raise DataError(
            f"{path} has {len(rows):,} tracks, and the records have {layout.track_count:,}. Use the table that "
            "they were made from, or move it away to read the tracks without names and strand pairs."
        )
    names = tuple(row.text("identifier") or row.label for row in rows)
    is_in_doubt = not any(row.text("strand_pair") for row in rows) and lookalike_strands(names)
    pairs = None if is_in_doubt else strand_pairs_of(rows)
    return replace(layout, tracks=names, strand_pairs=pairs, scaling=_scaling_of(rows, layout.bin))


def _scaling_of(rows: Sequence[TableRow], width: int) -> tuple[str, ...] | None:
    """A folder does not say which of Baskerville's two transforms made it, so this is None where they differ."""
    texts = []
    for row in rows:
        scale, clip_soft, clip = (row.number(column) for column in ("scale", "clip_soft", "clip"))
        settings = (row.statistic, 1.0 if scale is None else scale, clip_soft, clip)
        current, old = (describe_scaling(*settings, is_borzoi, width) for is_borzoi in (False, True))
        if not row.statistic or current != old:
            return None
        texts.append(current)
    return tuple(texts)


def bare_name(name: str) -> str:
    """The same for the usual spellings of one chromosome: `chr1`, `Chr01` and `1`, or `chrM` and `MT`."""
    bare = re.sub(r"^(chromosome|chrom|chr)?[_-]?0*", "", name.lower())
    return "m" if bare in ("mt", "mito") else bare


def genome_settings(dataset: Manifest) -> list[GenomeSettings]:
    """Of each part that was made from a genome."""
    return [*dataset.source_options("genome"), *dataset.source_options("genome series")]


def landmarks_of(
    names: Sequence[str], lengths: Sequence[int], checksums: Sequence[int]
) -> dict[str, list[int]]:
    """The length and the checksum of the longest chromosomes, by which a genome is known under any file name."""
    longest = sorted(zip(lengths, names, checksums), reverse=True)[:_MARKED_CHROMOSOMES]
    return {name: [length, checksum] for length, name, checksum in longest}


def is_same_genome(first: GenomeSettings, second: GenomeSettings) -> bool:
    """Copies of one assembly may differ in their scaffolds, their spelling, and what is masked in places.

    Format 2 has no landmarks, so there only the path tells.
    """
    if "landmarks" not in first or "landmarks" not in second:
        return bool(first["fasta"] == second["fasta"])
    ours, theirs = ({bare_name(name): mark for name, mark in s["landmarks"].items()} for s in (first, second))
    common = ours.keys() & theirs.keys()
    same_lengths = all(ours[name][0] == theirs[name][0] for name in common)
    return same_lengths and any(ours[name] == theirs[name] for name in common)


def are_divided_alike(first: GenomeSettings, second: GenomeSettings) -> bool:
    """Whether the settings of two parts show that no place of their genome is in two splits."""
    if "windows_checksum" in first:
        return bool(first["windows_checksum"] == second.get("windows_checksum"))
    stretches = held_out_stretches(first)
    return stretches is not None and stretches == held_out_stretches(second)


def stretches_to_json(stretches: Iterable[Stretch]) -> list[str]:
    return [f"{name}:{start}-{end}" for name, start, end in stretches]


def held_out_stretches(settings: GenomeSettings) -> dict[str, list[Stretch]] | None:
    """The stretches of each split but train, or None if only the windows tell where the splits lie."""
    if "held_out" in settings:
        return {split: list(map(_stretch_of, texts)) for split, texts in settings["held_out"].items()}
    # Format 2 has only the options, and drew its shares by the windows.
    scheme = settings["splits"]
    if scheme["by_name"] or scheme["holdout"] or scheme["folds"]:
        return None
    assigned = {split: names for split, names in scheme["assign"].items() if split != "train"}
    return {split: [(name, 0, 1 << 40) for name in sorted(names)] for split, names in assigned.items()}


def _stretch_of(text: str) -> Stretch:
    name, _, span = text.rpartition(":")
    start, end = span.split("-")
    return name, int(start), int(end)
