"""Small synthetic files with the names and layouts of the yeast files that the manual's examples use.

The tracks follow the sequence, so that a model can learn them: they rise around a motif and with GC content.
"""

import numpy as np

from tests.genome.files import random_bases, write_bed, write_bigwig, write_fasta

LENGTHS = {"II": 30_000, "IV": 50_000, "XVI": 30_000}
MOTIF = "TTAGGGTTAGGG"
STEP = 20


def write_stand_ins(folder):
    random = np.random.default_rng(0)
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
    for name, values in tracks.items():
        write_bigwig(folder / f"yeast_{name}.bw", values)
