"""Small synthetic files with the names and layouts of the genomes that the manual's examples use.

The yeast tracks follow the sequence, so that a model can learn them: they rise around a motif and with GC content.
"""

import gzip

import numpy as np

from tests.genome.basenji_files import write_basenji_folder
from tests.genome.files import (
    random_bases,
    random_coverage,
    write_bed,
    write_bigwig,
    write_fasta,
    write_table,
)

LENGTHS = {"II": 30_000, "IV": 50_000, "XVI": 30_000}
MOTIF = "TTAGGGTTAGGG"
STEP = 20


def write_stand_ins(folder):
    random = np.random.default_rng(0)
    _write_yeast(folder, random)
    _write_species(folder, random, "hg38", "human", ["cage+", "cage-", "dnase"])
    _write_species(folder, random, "mm10", "mouse", ["cage+", "cage-"])
    write_basenji_folder(folder / "basenji_human")


def _write_species(folder, random, assembly, species, tracks):
    lengths = {"chr1": 40_000, "chr8": 10_000}
    write_fasta(
        folder / f"{assembly}.fa.gz", {name: random_bases(random, size) for name, size in lengths.items()}
    )
    rows = []
    for name, pair in zip(tracks, (1, 0, 2)):
        file = f"{species}_{name}.bw"
        write_bigwig(folder / file, {name: random_coverage(random, size) for name, size in lengths.items()})
        rows.append({"identifier": name, "file": file, "sum_stat": "mean", "strand_pair": pair})
    write_table(folder / f"targets_{species}.txt", rows)


def _write_yeast(folder, random):
    chromosomes, peaks = {}, []
    tracks = {name: {} for name in ("RNA.fwd", "RNA.rev", "PolII", "Scc1", "MNase")}
    for name, length in LENGTHS.items():
        bases = list(random_bases(random, length))
        summits = np.arange(2000, length - 2000, 5000) + random.integers(0, 500)
        for summit in summits:
            bases[summit : summit + len(MOTIF)] = MOTIF
            peaks.append(
                [name, summit - 200, summit + 300, f"peak_{len(peaks)}", 50, ".", 3.0, 9.0, 8.0, 200]
            )
        chromosomes[name] = "".join(bases)
        steps = np.array(bases).reshape(-1, STEP)
        share = {letters: np.isin(steps, list(letters)).mean(axis=1) for letters in ("A", "T", "GC", "AT")}
        distance = np.abs(np.arange(0, length, STEP)[:, None] - summits).min(axis=1)
        signals = [share["A"], share["T"], share["AT"], np.exp(-distance / 150), share["GC"]]
        for track, signal in zip(tracks.values(), signals):
            track[name] = np.repeat(10 * signal.round(2), STEP).astype(np.float32)
    write_fasta(folder / "yeast_R64.fa.gz", chromosomes)
    write_bed(folder / "yeast_Scc1.narrowPeak", peaks)
    calls = [f"{name}\t{start + 201}\t.\tTT\tT,GT\t.\tPASS\t.\n" for name, start, *_ in peaks]
    (folder / "yeast_calls.vcf.gz").write_bytes(gzip.compress("".join(calls).encode()))
    for name, values in tracks.items():
        write_bigwig(folder / f"yeast_{name}.bw", values)
