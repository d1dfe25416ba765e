"""What a program pays for: nothing heavy is imported before it is needed."""

import subprocess
import sys

import pytest

HEAVY = {"h5py", "apache_beam", "tensorflow", "keras", "torch", "jax", "numba"}
START = "import contextlib, sys, datapipe\nfrom datapipe import cli\npath, out = sys.argv[1:]"
EVERY_HELP = "for name in cli.COMMANDS:\n with contextlib.suppress(SystemExit): cli.main([name, '--help'])"


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("import datapipe", {*HEAVY, "numpy"}),
        (EVERY_HELP, HEAVY),
        ("cli.main(['inspect', path + '/../reads.h5'])", HEAVY - {"h5py"}),
        (
            "list(datapipe.numpy_batches(path, batching=8, transforms=[datapipe.transforms.Shift(1)]))",
            HEAVY - {"numba"},
        ),
        pytest.param(
            "datapipe.convert(path + '/../reads.h5', out)",
            HEAVY - {"h5py", "apache_beam"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "next(iter(datapipe.load(path, batching=8)))", {"apache_beam", "torch"}, marks=pytest.mark.slow
        ),
    ],
    ids=["import", "help", "inspect", "numpy_batches", "convert", "load"],
)
def test_what_is_not_needed_is_not_imported(reads, tmp_path, program, absent):
    command = [sys.executable, "-c", f"{START}\n{program}\nprint(*sys.modules)", reads[0], tmp_path]
    modules = subprocess.check_output(command, text=True).splitlines()[-1].split()
    assert "datapipe" in modules
    assert not absent & set(modules)
