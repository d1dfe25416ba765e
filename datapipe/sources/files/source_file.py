"""One input file of a source, and the reader of its format."""

from dataclasses import dataclass

from datapipe.sources.fastx import fastx_reader
from datapipe.sources.file_reader import FileReader
from datapipe.sources.hdf5 import hdf5_reader
from datapipe.sources.source import Input, Stamp

READERS: dict[str, FileReader] = {"HDF5": hdf5_reader, "FASTA": fastx_reader, "FASTQ": fastx_reader}


@dataclass(frozen=True)
class SourceFile(Input):
    """One file as one split reads it.

    Attributes:
        format: its key in `READERS`.
        runs: the rows to read, as `(start, stop)`, or None if it can be read only from start to end.
        chunk_rows: tasks should start at multiples of this.
        least_rows: shorter tasks would decompress the same chunks again and again.
        stamps: of every file that holds its data.
    """

    format: str
    runs: list[tuple[int, int]] | None
    chunk_rows: int
    least_rows: int
    stamps: dict[str, Stamp]
