import pytest

from datapipe.sources.file_reader import FileLimits
from datapipe.sources.files import opening
from tests.sources.direct import write_marked


@pytest.fixture
def write(tmp_path):
    """Writes an HDF5 file from a dict, in which keys with an @ are attributes."""
    return lambda items, name="source.h5": write_marked(tmp_path / name, items)


@pytest.fixture
def tiny_steps(monkeypatch):
    """Makes small files cross the boundaries of slabs and tasks, and take the paths of large ones."""
    limits = FileLimits(slab_bytes=700, slab_rows=23, task_bytes=6000, direct_chunk_bytes=0, band_bytes=4000)
    monkeypatch.setattr(opening, "LIMITS", limits)
