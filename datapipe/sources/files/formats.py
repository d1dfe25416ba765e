"""The formats that can be read, and telling a file's format by its content, and never by its name."""

import io
import os

from datapipe.errors import DataError
from datapipe.sources.fastx import reader as fastx_reader
from datapipe.sources.file_reader import FileReader
from datapipe.sources.hdf5 import reader as hdf5_reader
from datapipe.sources.hdf5.access import SIGNATURE
from datapipe.sources.paths import does_not_exist
from datapipe.storage import is_remote
from datapipe.storage.streams import WatchedFile, open_decompressed

READERS: dict[str, FileReader] = {"HDF5": hdf5_reader, "FASTA": fastx_reader, "FASTQ": fastx_reader}

_NEAR_BYTES = 32 << 10  # a store gives these with its first answer


def _recipe(what: str) -> str:
    return f"It is {what}: give its records to datapipe.write, as the recipe in docs/writing.md shows."


_LOOKALIKES = {
    SIGNATURE: "It is compressed HDF5: unpack it first.",
    b"\x93NUMPY": _recipe("a NumPy .npy array"),
    b"PAR1": _recipe("Parquet"),
    b"\x8bPOD": _recipe("POD5"),
    b"ARROW1": _recipe("an Arrow table, which reads like Parquet"),
    b"MATLAB 5": "It is a MATLAB file of before 7.3: save it with -v7.3.",
    b"CDF": "It is classic NetCDF: convert it with nccopy -k nc4.",
    b"\x0e\x03\x13\x01": "It is HDF4: convert it with h4toh5.",
    b"BAM\x01": "It is BAM: convert it with samtools fastq.",
    b"\x26\xfc\x8f\x88": "It is a bigWig: give it to datapipe genome, with --tracks.",
    b"version https://git-lfs": "It is a Git LFS pointer: run git lfs pull.",
    b"PK": "It is a zip archive: unpack it first.",
    b"<": "It looks like a web page: download it again.",
}


def format_of(path: str) -> str:
    """One of `READERS`. Anything else raises DataError, with what to do instead."""
    if not is_remote(path) and os.path.exists(path) and not os.path.isfile(path):
        raise DataError(f"{path} is not a regular file, and workers open inputs by name. Save it to a file.")
    try:
        file = io.BufferedReader(WatchedFile(path))
    except FileNotFoundError:
        raise does_not_exist(path) from None
    with file:
        size = file.seek(0, os.SEEK_END)
        if not size:
            raise DataError(f"{path} is empty, so it has no records. Copy it again, or leave it out.")
        for within in (_NEAR_BYTES, size):  # each far place costs a request
            for reader in dict.fromkeys(READERS.values()):
                if name := reader.sniff(path, file, within):
                    return name
    raise _unknown_format(path)


def _unknown_format(path: str) -> DataError:
    with open_decompressed(path) as file:
        head = file.read(512)
    hint = "A FASTA file begins with '>', and a FASTQ file with '@'. For other formats, see docs/writing.md."
    hint = next((text for magic, text in _LOOKALIKES.items() if head.startswith(magic)), hint)
    if head.startswith(b"PK") and b".npy" in head:
        hint = _recipe("a NumPy .npz archive of .npy arrays")
    elif head[257:262] == b"ustar":
        hint = "It is a tar archive: unpack it first."
    *others, last = READERS
    return DataError(f"{path} is not {', '.join(others)} or {last}: it begins with {head[:24]!r}. {hint}")
