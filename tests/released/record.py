"""Writes what a release gives. With that release installed: `python -m tests.released.record FILE.json`."""

import json
import sys
import tempfile
from pathlib import Path

import datapipe
from tests.released import cases, surface
from tests.released.sources import write_sources


def record(folder):
    write_sources(folder)
    for name in cases.CONVERSIONS:
        cases.convert(name, folder)
    names = surface.python_names(folder / "reads")
    return {
        "files": {name: cases.file_hashes(name, folder) for name in cases.CONVERSIONS},
        "fitted": cases.fitted_buckets(folder),
        "planned": {
            name: cases.batches_hash(datapipe.numpy_batches, name, folder) for name in cases.READINGS
        },
        "streamed": {name: cases.batches_hash(datapipe.stream, name, folder) for name in cases.STREAMED},
        "names": {name: None if words is None else " | ".join(words) for name, words in names.items()},
        "flags": {command: " ".join(flags) for command, flags in surface.flags().items()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        Path(sys.argv[1]).write_text(json.dumps(record(Path(temporary)), indent=1) + "\n")
