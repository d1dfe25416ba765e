"""Records that a holdout must not part although no option says so: mates, and windows that overlap."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from datapipe._core.threads import parallel_map
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import Framing
from datapipe.format.index import Index
from datapipe.format.manifest import read_sources
from datapipe.sources.fastx.first_records import first_records
from datapipe.sources.fastx.text_records import first_word, fragment_of
from datapipe.sources.files.file_source import FileSource
from datapipe.sources.source import Source
from datapipe.sources.splits.earlier import EarlierDataset
from datapipe.sources.splits.group_keys import group_keys
from datapipe.sources.wording import field_flags

_FIRST_READS = 64  # of each file
_MOST_MATES = 4  # two reads and two indexes. More reads of one file share a sample's name, not a fragment's
_FILES_AT_ONCE = 16


@dataclass(frozen=True)
class Mates:
    """The names of two reads of one fragment, and the stored field that tells each read's fragment."""

    first: str
    second: str
    field: str


def find_mates(source: Source, earlier: EarlierDataset | None, among_new: bool) -> Mates | None:
    """Looks at the first reads of each file. Raises if there are mates, and no field tells them.

    Args:
        source: the new records.
        earlier: a dataset in which the mates of new reads may be.
        among_new: whether mates count that are both new.
    """
    if not isinstance(source, FileSource):
        return None
    paths = list(dict.fromkeys(file.path for file in source.inputs if file.format != "HDF5"))
    if not paths:
        return None
    texts = {spec.path: spec.name for spec in source.specs if source.schema[spec.name].kind == "text"}
    field = texts.get("fragment") or texts.get("name")
    name_of: dict[bytes, bytes] = {}
    if earlier:
        name_of = {fragment_of(name): name for name in _paired(_stored_names(earlier, field))}
    for name in _paired(parallel_map(_first_names, paths, _FILES_AT_ONCE)):
        if fragment_of(name) in name_of:
            first, second = (text.decode(errors="replace") for text in (name_of[fragment_of(name)], name))
            if field:
                return Mates(first, second, field)
            flags = field_flags(*map(str, source.specs), "fragment=fragment")
            raise DataError(
                f"{first} and {second} are mates, and the holdout would put such pairs into different splits. It "
                f"keeps them together if their names are stored: convert all inputs with {flags}"
            )
        if among_new:
            name_of[fragment_of(name)] = name
    return None


def _paired(names_by_file: Iterable[list[bytes]]) -> Iterable[bytes]:
    """The names that may be those of mates."""
    for names in names_by_file:
        counts = Counter(map(fragment_of, names))
        yield from (name for name in names if fragment_of(name) and counts[fragment_of(name)] <= _MOST_MATES)


def _first_names(path: str) -> list[bytes]:
    first = first_records(path)
    if first is None:
        return []
    names = first.records.names[:_FIRST_READS]
    if first.format == "FASTA":  # two genomes may both begin with chr1
        return [name for name in names if fragment_of(name) != first_word(name)]
    return names


def _stored_names(earlier: EarlierDataset, field: str | None) -> Iterable[list[bytes]]:
    """The first names of each of a dataset's inputs: from its records, or else from the files that are still there."""
    if field is None:
        for entry in read_sources(earlier.folder, earlier.manifest):
            with contextlib.suppress(OSError, DataError, UsageError):
                yield _first_names(entry.path) if entry.path else []
        return
    by_file = defaultdict(list)
    for name, split in earlier.manifest.splits.items():
        rows = Index(earlier.folder, split, Framing(earlier.manifest.schema)).rows
        rows = rows[rows["row"] < _FIRST_READS]
        if len(rows):
            names = group_keys(earlier.column(name, field, rows["id"].astype(np.int64)))
            for file, read_name in zip(rows["file"].tolist(), names):
                by_file[file].append(read_name)
    yield from by_file.values()


def chains_of(spans: np.ndarray) -> np.ndarray:
    """A number for each of the spans `[count, 2]`. It is equal for those that overlap, or are linked by others."""
    order = np.argsort(spans[:, 0], kind="stable")
    starts, ends = spans[order].T
    begins_chain = np.ones(len(spans), bool)
    begins_chain[1:] = starts[1:] >= np.maximum.accumulate(ends)[:-1]
    chains = np.empty(len(spans), np.int64)
    chains[order] = np.cumsum(begins_chain)
    return chains
