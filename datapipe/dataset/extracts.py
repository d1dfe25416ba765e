"""Reading small fields and moments from a split's extracts, in place of its shards."""

from collections.abc import Iterator, Sequence

import numpy as np

from datapipe._core.moments import MOMENTS
from datapipe._core.ragged import offsets_of
from datapipe.dataset.frames import FrameReader, Values
from datapipe.format.extract import channels_of
from datapipe.format.manifest import DamageError, Extract, Section
from datapipe.format.schema import Field
from datapipe.storage import join

_LEAST_READ_BYTES = 4096  # what reading a record costs, however small it is


class ExtractReader:
    """Each conversion that has added to the split has a range of ids, which is also its range of positions."""

    def __init__(self, frames: FrameReader) -> None:
        self._frames = frames
        self._starts = offsets_of(np.array([index.records for index in frames.split.indexes]))
        self._extracts = {extract.index: extract for extract in frames.split.extracts}

    def copies(
        self, positions: np.ndarray, fields: Sequence[Field]
    ) -> Iterator[tuple[slice, dict[str, Values] | None]]:
        """Cuts rising positions into runs. Each comes with its values, or with None if its records are to be read."""
        split = self._frames.split
        record_bytes = max(split.size // split.records, _LEAST_READ_BYTES)
        edges = positions.searchsorted(self._starts).tolist()
        for number in np.flatnonzero(np.diff(edges)).tolist():
            run = slice(edges[number], edges[number + 1])
            sections = [section for field in fields if (section := self._section(number, field, None))]
            size = sum(section.size for section in sections)
            if len(sections) < len(fields) or size > (run.stop - run.start) * record_bytes:
                yield run, None
                continue
            yield (
                run,
                {
                    field.name: self._copy(number, field, section, positions[run])
                    for field, section in zip(fields, sections)
                },
            )

    def moments(self, ids: np.ndarray, field: Field, axis: int) -> tuple[list[np.ndarray], np.ndarray]:
        """As `Part.known_moments`."""
        numbers = self._starts.searchsorted(ids, side="right") - 1
        is_known = np.bincount(numbers, minlength=len(self._starts) - 1) == np.diff(self._starts)
        known = []
        for number in np.flatnonzero(is_known).tolist():
            if section := self._section(number, field, axis):
                size = channels_of(field, axis) * MOMENTS.itemsize
                known.append(self._read(self._extracts[number], section, size).view(MOMENTS))
            else:
                is_known[number] = False
        return known, ids[~is_known[numbers]]

    def _section(self, number: int, field: Field, axis: int | None) -> Section | None:
        sections = self._extracts[number].sections if number in self._extracts else ()
        return next((found for found in sections if (found.field, found.axis) == (field.name, axis)), None)

    def _copy(self, number: int, field: Field, section: Section, positions: np.ndarray) -> Values:
        first, end = self._starts[number : number + 2].tolist()
        places = positions.astype(np.int64) - first
        rows = self._frames.framing.rows(field, self._frames.index.rows["lengths"][first:end])
        offsets = offsets_of(rows * field.unit_bytes)
        data = self._read(self._extracts[number], section, int(offsets[-1]))
        return Values(data, offsets.take(places), rows.take(places))

    def _read(self, extract: Extract, section: Section, size: int) -> np.ndarray:
        """`size` is what the index and the schema say that it has."""
        path = join(self._frames.folder, extract.file.name)
        if section.size != size:
            raise DamageError(f"{path} does not describe the {section.field} of this split's records")
        start = sum(earlier.size for earlier in extract.sections[: extract.sections.index(section)])
        return extract.file.read_array(self._frames.folder, range(start, start + size), section.crc32c)
