from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import datapipe
from datapipe.format.manifest import read_manifest
from tests.genome.files import random_bases, random_coverage, write_bigwig, write_fasta


@dataclass
class Genome:
    """A FASTA file and two bigWigs, with the values that went into them."""

    folder: Path
    fasta: Path
    chromosomes: dict
    bigwigs: list
    coverage: list


@pytest.fixture(scope="session")
def genome(tmp_path_factory):
    """Three chromosomes. chr1 has a run of N from 3,000 to 3,500. Tests must not change the files."""
    folder = tmp_path_factory.mktemp("genome")
    random = np.random.default_rng(0)
    chromosomes = {
        "chr1": random_bases(random, 3000) + "N" * 500 + random_bases(random, 4517),
        "chr2": random_bases(random, 5003),
        "chrM": random_bases(random, 901),
    }
    coverage = [
        {name: random_coverage(random, len(bases), missing) for name, bases in chromosomes.items()}
        for missing in (0.2, 0)
    ]
    bigwigs = [
        write_bigwig(folder / f"{name}.bw", values) for name, values in zip(("gaps", "full"), coverage)
    ]
    return Genome(folder, write_fasta(folder / "genome.fa", chromosomes), chromosomes, bigwigs, coverage)


@dataclass
class Made:
    path: Path
    printed: str

    def records(self, split="train"):
        return datapipe.open_records(self.path, split)

    def splits(self):
        return {split: list(self.records(split)) for split in read_manifest(str(self.path)).splits}


@pytest.fixture
def make(cli, tmp_path):
    """Runs `datapipe genome`, which must succeed."""

    def run(fasta, *flags):
        output = tmp_path / "dataset"
        status, printed = cli("genome", fasta, "-o", output, "--overwrite", "--workers", 1, *flags)
        assert status == 0, printed
        return Made(output, printed)

    return run


@pytest.fixture
def refusal(cli, tmp_path):
    """Runs `datapipe genome`, which must fail before it writes anything, and gives its message."""

    def run(fasta, *flags, status=1):
        found, printed = cli("genome", fasta, "-o", tmp_path / "refused", *flags)
        assert found == status, printed
        assert not (tmp_path / "refused").exists()
        return printed

    return run
