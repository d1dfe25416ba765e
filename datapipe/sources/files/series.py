"""Files as series: the rows are steps, and each file, or each match of a wildcard, is a series."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar, Self

import numpy as np

from datapipe._core import typed_json
from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field, Schema
from datapipe.format.series import Layout
from datapipe.sources.file_reader import FileOptions
from datapipe.sources.files.joining import describe_file
from datapipe.sources.files.source import FileSource
from datapipe.sources.series import (
    Division,
    Series,
    check_rows,
    piece_schema,
    place_of_piece,
    slabs_of_pieces,
)
from datapipe.sources.slab import Slab, SlabNotes, values_of
from datapipe.sources.source import Input, Source
from datapipe.sources.syntax import FieldSpec, parse_field


def with_rows(specs: Sequence[FieldSpec], path: str, split: str) -> list[FieldSpec]:
    """Gives `rows` to each field whose wildcard matches arrays in this file, and not single values."""
    changed = []
    for spec in specs:
        if spec.whole or spec.cut_by:
            raise UsageError(
                f"With --series the rows of {spec.place} are steps. Leave out whole, offsets and lengths; or leave "
                "out --series, since records.windows also cuts records of variable length."
            )
        if spec.wildcards and not spec.rows and spec.attribute is None:
            bare = FieldSpec(spec.name, spec.path, column=spec.column, fill=True, raw=True)
            found = describe_file(path, split, [bare], FileOptions()).info.fields
            if not found or found[spec.name].shape:
                spec = spec.with_option("rows")
        changed.append(spec)
    return changed


def _by_rate(specs: Sequence[FieldSpec]) -> list[list[str]]:
    """The fields of each bin, which have the same number of rows. As rows, they follow nothing."""
    bins = dict.fromkeys(spec.bin for spec in specs)
    return [[str(_unaligned(spec)) for spec in specs if spec.bin == bin] for bin in bins]


def _unaligned(spec: FieldSpec) -> FieldSpec:
    return replace(spec, follows=None, bin=1, crop=0, as_typed=None) if spec.follows else spec


@dataclass(frozen=True)
class FileSeries(Source):
    """A record's row is the number of its piece among those of its file.

    Attributes:
        rates: for the fields of each bin, the source whose records are their rows.
        first_series: the number of each input's first series, and then the count of all.
    """

    kind: ClassVar[str] = "series"
    schema: Schema
    rates: Sequence[FileSource]
    division: Division
    first_series: Sequence[int]
    layout: Layout = field(kw_only=True)

    @classmethod
    def open(
        cls,
        specs: Sequence[FieldSpec],
        open_rows: Callable[[list[str]], FileSource],
        division: Division,
        length_field: str | None = None,
        earlier: Layout | None = None,
    ) -> Self:
        """Opens every input, and raises for whatever can be known to be wrong.

        Args:
            specs: the fields as they were named. If there are none, `open_rows` chooses them.
            open_rows: gives the source of the rows of some fields.
            division: how the series are divided.
            length_field: the field that the others follow.
            earlier: the layout of the dataset that they join.
        """
        rates = [open_rows(own) for own in _by_rate(specs) or [[]]]
        named = {spec.name: spec for spec in specs}
        fields = [_of_pieces(rows, row, named.get(row.name)) for rows in rates for row in rows.schema]
        schema = piece_schema(fields, length_field)
        names = _file_names([file.path for file in rates[0].inputs])
        by_file = [_series_of(number, name, rates, schema) for number, name in enumerate(names)]
        layout = division.lay_out([series for own in by_file for series in own], schema, earlier)
        first_series = offsets_of(np.array([len(own) for own in by_file])).tolist()
        return cls(schema, rates, division, first_series, layout=layout)

    @cached_property
    def _first_pieces(self) -> np.ndarray:
        """Of each input, and then the count of all."""
        return self._pieces["series"].searchsorted(self.first_series)

    @cached_property
    def _pieces(self) -> np.ndarray:
        return self.layout.pieces()

    @cached_property
    def inputs(self) -> Sequence[Input]:  # type: ignore[override]
        files = zip(np.diff(self._first_pieces).tolist(), zip(*(rows.inputs for rows in self.rates)))
        return [Input(own[0].path, own[0].split, count, sum(f.size for f in own)) for count, own in files]

    @property
    def splits(self) -> list[str]:
        return list(self.layout.splits)

    @cached_property
    def _task_pieces(self) -> int:
        """A task holds its pieces at once. It is long enough that few chunks are inflated by two."""
        piece = self.layout.piece
        piece_bytes = sum(piece // stored.bin * stored.unit_bytes for stored in self.schema)
        chunk_rows = max(max(file.least_rows, file.chunk_rows) for file in self.rates[0].inputs)
        limits = self.rates[0].file_options.limits
        for_chunks = min(4 * chunk_rows // piece, limits.band_bytes // 4 // piece_bytes)
        return max((limits.task_bytes or self.task_bytes) // piece_bytes, for_chunks, 1)

    @property
    def task_count(self) -> int:
        return -(-len(self._pieces) // self._task_pieces)

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        """No step can be skipped, since that would move all later ones."""
        first = task * self._task_pieces
        end = min(first + self._task_pieces, len(self._pieces))
        runs = []  # the number of each file, and its pieces
        while first < end:
            number = int(self._first_pieces.searchsorted(first, side="right")) - 1
            runs.append((number, range(first, min(end, int(self._first_pieces[number + 1])))))
            first = runs[-1][1].stop
        by_rate = []
        for rows in self.rates:
            spans = [(number, [self._rows_of(rows, number, pieces)]) for number, pieces in runs]
            by_file = groupby(rows.read_rows(spans, skip_bad_records=None), lambda slab: slab.file_number)
            by_rate.append(list(slabs) for _, slabs in by_file)
        for (number, pieces), *slabs in zip(runs, *by_rate, strict=True):
            yield from self._as_pieces(number, pieces.start, pieces.stop, slabs)

    def _rows_of(self, rows: FileSource, number: int, run: range) -> range:
        """Pieces of one file lie side by side in its rows."""
        pieces, bin = self._pieces[run.start : run.stop], self.schema[rows.schema.names[0]].bin
        earlier = np.array(self.layout.lengths[self.first_series[number] : pieces[0]["series"]], np.int64)
        start = int((-(-earlier // bin)).sum() + pieces[0]["start"] // bin)
        return range(start, start + int((-((pieces["start"] - pieces["end"]) // bin)).sum()))

    def _as_pieces(self, number: int, first: int, stop: int, by_rate: list[list[Slab]]) -> Iterator[Slab]:
        pieces = self._pieces[first:stop]
        values: dict[str, np.ndarray] = {}
        changes: Counter[tuple[str, str]] = Counter()
        linked: set[str] = set()
        for rows, slabs in zip(self.rates, by_rate):
            for name in rows.schema.names:
                values[name] = np.concatenate([values_of(slab.columns[name]) for slab in slabs])
            for slab in slabs:
                changes.update(slab.notes.changes)
                linked |= slab.notes.linked
        notes = SlabNotes(first - int(self._first_pieces[number]), changes=changes, linked=frozenset(linked))
        yield from slabs_of_pieces(
            self.schema, self.splits, pieces, values, self.inputs[number].path, number, notes
        )

    def place_of(self, file_number: int, row: int) -> str:
        return place_of_piece(self.layout, self._pieces[self._first_pieces[file_number] + row])

    def options(self) -> dict[str, Any]:
        """Those of files, with what decides the pieces."""
        specs = [spec for rows in self.rates for spec in rows.specs]
        aligned = [
            replace(s, follows=self.schema[s.name].follows, bin=self.schema[s.name].bin) for s in specs
        ]
        by_rows = [rows.options() for rows in self.rates]
        return by_rows[0] | {
            "fields": [new.render() if new.bin > 1 else str(spec) for spec, new in zip(specs, aligned)],
            "legends": [legend for options in by_rows for legend in options["legends"]],
            "length_field": self.schema.length_field,
            "piece": self.layout.piece,
            "division": typed_json.to_plain(self.division),
        }

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> Self:
        def open_rows(fields: list[str]) -> FileSource:
            return FileSource.reopen({**options, "fields": fields})

        specs = [parse_field(text) for text in options["fields"]]
        division = typed_json.from_plain(Division, options["division"])
        # Of an earlier layout only the size of a piece decides the records.
        only_its_piece = Layout(options["piece"], 1, [], [], [], [])
        return cls.open(specs, open_rows, division, options["length_field"], only_its_piece)


def _of_pieces(rows: FileSource, row: Field, named: FieldSpec | None) -> Field:
    """The field of a piece, from that of one step."""
    file = rows.inputs[0]
    if file.format != "HDF5":
        raise UsageError(
            f"{file.path} is {file.format}, whose records are no steps. For a genome, use datapipe genome without "
            "--length. Otherwise leave out --series: records.windows also cuts records of variable length."
        )
    if row.kind != "array" or row.variable or row.alphabet or row.sizes:
        raise UsageError(
            f"With --series each row is a step of numbers, with one fixed shape, and {row.name} is {row.describe()}. "
            "Leave it out of the fields."
        )
    piece = replace(row, shape=(None, *row.shape))
    return replace(piece, follows=named.follows, bin=named.bin, crop=named.crop) if named else piece


def _file_names(paths: Sequence[str]) -> list[str]:
    """Without the folder that all share."""
    home = posixpath.dirname(posixpath.commonprefix(list(paths)))
    return [path.removeprefix(home).lstrip("/") for path in paths]


def _series_of(number: int, file_name: str, rates: Sequence[FileSource], schema: Schema) -> list[Series]:
    """The series of one input. A match is named by its path, after its file's name if there are several."""
    file = rates[0].inputs[number]
    if file.count is None:
        raise UsageError(
            f"{file.path} lists the rows of its splits, which need not be consecutive steps. Take all with --split "
            "all, and divide them with --holdout."
        )
    own_files = [rows.inputs[number] for rows in rates]
    if len({tuple(key for key, _, _ in own.blocks) for own in own_files}) > 1:
        raise DataError(
            f"{file.path}: the fields' wildcards match different series. Give each series every field."
        )
    has_several = any(other.path != file.path for other in rates[0].inputs)
    found = []
    for blocks in zip(*(own.blocks or [("", "", own.count or 0)] for own in own_files)):
        group = blocks[0][1]
        name = f"{file_name}/{group}" if group and has_several else group or file_name
        rows = {key: count for own, (_, _, count) in zip(rates, blocks) for key in own.schema.names}
        found.append(Series(name, check_rows(f"{file.path} {group}".strip(), schema, rows), file.split))
    return found
