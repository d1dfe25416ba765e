"""Small files that unfold without end are answered or refused, within a cap on memory and on CPU time."""

import gzip
import subprocess
import sys

import h5py
import numpy as np
import pytest

from datapipe.storage.streams import MAX_LINE_BYTES
from tests.sources.direct import read

# The caps are far above what a refusal needs, and far below what unfolding any of these files would.
CAPPED = """
import resource, sys
from datapipe.cli import main
import datapipe.beam_jobs.api
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for command in sys.argv[1:]:
    main(command.split())
    print("=====", flush=True)
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")]


def answers(folder, *commands):
    """What each command says."""
    command = [sys.executable, "-c", CAPPED, *commands]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout.split("=====")[:-1]


def test_shared_and_deep_groups(tmp_path):
    for name, depth, links in (("shared", 28, 1), ("wide", 12, 9), ("deep", 1500, 0)):
        with h5py.File(tmp_path / name, "w") as file:
            group = file
            for _ in range(depth):
                below = group.create_group("g")
                group.update({f"link{n}": below for n in range(links)})
                group = below
            group["x"] = np.ones((4, 4))
    expected = {
        "gen shared -o out -f x=**": "the same groups again and again",
        f"gen wide -o out -f x={'*/' * 12}x": "the same groups again and again",
        "gen deep -o out -f x=**/x": "more than 32 groups deep",
        "gen deep -o out -f x=nothing": "has no /nothing",
        "gen shared -o out": "lie too deep",
        "gen deep -o out": "lie too deep",
        "inspect wide": "For 4 records",
    }
    for said, message in zip(answers(tmp_path, *expected), expected.values(), strict=True):
        assert message in said


def test_giant_header_lines(tmp_path):
    starts = {
        "fasta": (b">a\nACGT\n>", b"x", 3),
        "blank": (b">a\nACGT\n", b" ", 3),
        "fastq": (b"@a\nAC\n+\nII\n@", b"x", 5),
        "plus": (b"@a\nAC\n+\nII\n@b\nAC\n+", b"x", 7),
    }
    for name, (start, letter, _) in starts.items():
        (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(letter * 2**22) * 1024)
    commands = [f"gen {name} -o {name}-out --workers 1" for name in starts]
    for said, (_, _, line) in zip(answers(tmp_path, *commands), starts.values(), strict=True):
        assert f"line {line} is longer than the limit" in said


def test_a_line_of_bases_or_qualities_may_be_longer_than_a_header(tmp_path):
    size = MAX_LINE_BYTES + 2**23
    (tmp_path / "a.fa").write_bytes(b">a\n" + b"A" * size)
    (tmp_path / "a.fq").write_bytes(b"@a\n" + b"A" * size + b"\n+\n@" + b"5" * (size - 1))
    assert [len(read(tmp_path / name)[0]["sequence"]) for name in ("a.fa", "a.fq")] == [size, size]
