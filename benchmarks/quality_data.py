"""Synthetic data for the quality benchmark, and measures of samples that owe nothing to the models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

import datapipe

MOTIF = "TGACTCAG"


def dataset_of(folder: Path, splits: Mapping[str, Mapping[str, Sequence]]) -> Path:
    """Converts arrays by split and name. A list of strings becomes DNA, and a list of arrays varies in length."""
    folder.mkdir(parents=True, exist_ok=True)
    fields = set()
    with h5py.File(folder / "source.h5", "w") as file:
        for split, arrays in splits.items():
            for name, values in arrays.items():
                dna = isinstance(values[0], str)
                if isinstance(values, list):
                    dtype = h5py.string_dtype() if dna else h5py.vlen_dtype(values[0].dtype)
                    file.create_dataset(f"{split}/{name}", len(values), dtype)[:] = np.fromiter(
                        values, object
                    )
                else:
                    file[f"{split}/{name}"] = values
                fields.add(f"{name}={{split}}/{name}" + ",dna" * dna)
    datapipe.convert(
        folder / "source.h5", folder / "dataset", sorted(fields), splits=list(splits), quiet=True
    )
    return folder / "dataset"


def digits(public: Path) -> dict[str, dict[str, np.ndarray]]:
    with h5py.File(public / "digits.h5") as file:
        return {
            split: {"x": file[split]["image"][:], "y": file[split]["label"][:]} for split in ("train", "test")
        }


@dataclass(frozen=True)
class Calorimeter:
    """A toy of layers and rings. A shower reaches deeper with the logarithm of its energy, and widens as it goes.

    Depth and width vary from shower to shower, each by a log-normal factor of the given spread.
    """

    layers: int
    rings: int
    depth: float
    depth_growth: float
    depth_spread: float
    absorption: float
    width: float
    width_growth: float
    width_spread: float
    hits_per_energy: float

    def hits(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The Poisson numbers of hits, `[showers, cells]`, and each shower's energy, from 1 to 100."""
        energy = 10 ** rng.uniform(0, 2, count)
        depth = (self.depth + self.depth_growth * np.log(energy)) * rng.lognormal(0, self.depth_spread, count)
        layers, rings = np.arange(self.layers) + 0.5, np.arange(self.rings)
        along = layers ** depth[:, None] * np.exp(-self.absorption * layers)
        widths = (self.width + self.width_growth * layers) * rng.lognormal(0, self.width_spread, (count, 1))
        across = np.exp(-rings / widths[..., None])
        shares = (along / along.sum(1, keepdims=True))[..., None] * across / across.sum(2, keepdims=True)
        return rng.poisson(self.hits_per_energy * energy[:, None] * shares.reshape(count, -1)), energy


def showers(count: int, seed: int) -> dict[str, np.ndarray]:
    """`x`, the energy in each cell, and `energy`. Hits vary in energy, and a cell reads 0 below a threshold."""
    rng = np.random.default_rng(seed)
    hits, energy = Calorimeter(
        layers=5,
        rings=8,
        depth=1.6,
        depth_growth=0.35,
        depth_spread=0.2,
        absorption=1.3,
        width=0.6,
        width_growth=0.15,
        width_spread=0.15,
        hits_per_energy=20,
    ).hits(count, rng)
    cells = rng.gamma(2 * hits, 0.02)
    return {"x": np.where(cells < 0.01, 0, cells).astype(np.float32), "energy": energy.astype(np.float32)}


def counted_showers(count: int, seed: int) -> dict[str, np.ndarray]:
    """As `showers`, but each cell counts its hits to 10%, so one, two and three are peaks."""
    rng = np.random.default_rng(seed)
    hits, energy = Calorimeter(
        layers=9,
        rings=6,
        depth=1,
        depth_growth=0.5,
        depth_spread=0.15,
        absorption=0.7,
        width=0.8,
        width_growth=0.05,
        width_spread=0.1,
        hits_per_energy=12,
    ).hits(count, rng)
    cells = 0.07 * hits * rng.lognormal(0, 0.1, hits.shape)
    return {"x": cells.astype(np.float32), "energy": energy.astype(np.float32)}


def known_density(count: int, seed: int) -> tuple[dict[str, np.ndarray], float]:
    """Four values `x` that depend on two, `c`, and the mean of their true density in bits for each value.

    They have two modes, a curved ridge, a positive skewed value and a heavy-tailed one.
    """
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-1, 1, count), 10 ** rng.uniform(0, 2, count)

    def normal(x: np.ndarray, mean: np.ndarray, deviation: float | np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * ((x - mean) / deviation) ** 2) / (deviation * np.sqrt(2 * np.pi))

    mode = 1.5 + a
    first = rng.normal(rng.choice([-1, 1], count) * mode, 0.5)
    ridge = np.sin(first) + a
    second = rng.normal(ridge, 0.3)
    level = np.log(b) + 0.5 * second
    third = np.exp(rng.normal(level, 0.4))
    scale = np.exp(a)
    fourth = rng.laplace(first, scale)
    density = (normal(first, mode, 0.5) + normal(first, -mode, 0.5)) / 2 * normal(second, ridge, 0.3)
    density *= (
        normal(np.log(third), level, 0.4) / third * np.exp(-np.abs(fourth - first) / scale) / (2 * scale)
    )
    fields = {"x": np.column_stack([first, second, third, fourth]), "c": np.column_stack([a, b])}
    return {name: values.astype(np.float32) for name, values in fields.items()}, float(
        -np.log2(density).mean() / 4
    )


def signal_windows(public: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Windows of 200 to 600 samples of raw nanopore signal, as float32: of eight reads, and of two others."""
    rng, by_read = np.random.default_rng(0), []
    with h5py.File(public / "nanopore_multi_gzip.fast5") as file:
        for name in sorted(file):
            signal = file[name]["Raw/Signal"][:].astype(np.float32)
            ends = rng.integers(200, 601, len(signal) // 200).cumsum()
            by_read.append(np.split(signal, ends[ends < len(signal)])[:-1])
    train = [window for windows in by_read[:8] for window in windows]
    return train, [window for windows in by_read[8:] for window in windows]


def autoregressive_bits(train: Sequence[np.ndarray], test: Sequence[np.ndarray]) -> float:
    """Bits for each sample of `test` under the Gaussian model of order 1 that fits `train` best."""

    def neighbours(windows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        before, after = [window[:-1] for window in windows], [window[1:] for window in windows]
        return np.concatenate(before, dtype=float), np.concatenate(after, dtype=float)

    def bits(errors: np.ndarray, deviation: float) -> float:
        return float(
            np.sum(0.5 * (errors / deviation) ** 2 + np.log(deviation * np.sqrt(2 * np.pi))) / np.log(2)
        )

    before, after = neighbours(train)
    line = np.polynomial.Polynomial.fit(before, after, 1)
    firsts = bits(np.array([window[0] for window in test]) - before.mean(), before.std())
    test_before, test_after = neighbours(test)
    others = bits(test_after - line(test_before), (after - line(before)).std())
    return (firsts + others) / sum(map(len, test))


def planted_motif(count: int, seed: int) -> list[str]:
    """Uniform random DNA of 24 to 96 bases, each with `MOTIF` at a random place."""
    rng = np.random.default_rng(seed)
    sequences = []
    for length in rng.integers(24, 97, count) - len(MOTIF):
        background, place = "".join(rng.choice(list("ACGT"), length)), rng.integers(length + 1)
        sequences.append(background[:place] + MOTIF + background[place:])
    return sequences


def markov_samples(sequences: Sequence[str], lengths: Sequence[int], order: int, seed: int) -> list[str]:
    """Samples of the Markov chain of this order that fits `sequences` best, with one pseudocount."""
    counts: dict[str, np.ndarray] = {}
    for sequence in sequences:
        for place, base in enumerate(sequence):
            counts.setdefault(sequence[max(place - order, 0) : place], np.ones(4))["ACGT".index(base)] += 1
    rng, samples = np.random.default_rng(seed), []
    for length in lengths:
        sample = ""
        for draw in rng.random(length):
            totals = counts.get(sample[-order:], np.ones(4)).cumsum()
            sample += "ACGT"[np.searchsorted(totals, draw * totals[-1])]
        samples.append(sample)
    return samples


def sticky_chain(count: int, seed: int) -> tuple[list[str], float]:
    """DNA of 24 to 96 bases in which a base follows its predecessor in ACGT order 70% of the time.

    Its composition is uniform, so only a model of the order gets below 2 bits. Also returns the true
    entropy in bits per base.
    """
    rng, chances = np.random.default_rng(seed), np.array([0.1, 0.7, 0.1, 0.1])
    lengths = rng.integers(24, 97, count)
    walks = [(rng.integers(4) + rng.choice(4, length, p=chances).cumsum()) % 4 for length in lengths]
    bits = 2 * count - (lengths - 1).sum() * (chances * np.log2(chances)).sum()
    return ["".join("ACGT"[base] for base in walk) for walk in walks], float(bits / lengths.sum())


def spread_within_classes(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, the root mean square distance of its flat images from their mean."""
    return np.array([np.sqrt(images[labels == label].var(0).sum()) for label in np.unique(labels)])


def nearest_distances(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each flat image, the Euclidean distance to the closest of `others`."""
    squares = (images**2).sum(1)[:, None] - 2 * images @ others.T + (others**2).sum(1)
    return np.sqrt(np.maximum(squares.min(1), 0))
