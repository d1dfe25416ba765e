"""Synthetic data for the quality benchmark, and measures of samples that owe nothing to the models."""

from collections.abc import Mapping, Sequence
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


def showers(count: int, seed: int) -> dict[str, np.ndarray]:
    """A toy calorimeter of 5 layers with 8 rings each: `x`, the energy in each cell, and `energy`, from 1 to 100.

    A shower reaches deeper with the logarithm of its energy, and its depth and width vary. A cell gets a Poisson
    number of hits, whose energies vary too, and reads exactly 0 below a threshold.
    """
    rng = np.random.default_rng(seed)
    energy = 10 ** rng.uniform(0, 2, count)
    depth = (1.6 + 0.35 * np.log(energy)) * rng.lognormal(0, 0.2, count)
    layers, rings = np.arange(5) + 0.5, np.arange(8)
    along = layers ** depth[:, None] * np.exp(-1.3 * layers)
    widths = (0.6 + 0.15 * layers) * rng.lognormal(0, 0.15, (count, 1))
    hits = rng.poisson(20 * energy[:, None] * _cell_shares(along, np.exp(-rings / widths[..., None])))
    cells = rng.gamma(2 * hits, 0.02)
    return {"x": np.where(cells < 0.01, 0, cells).astype(np.float32), "energy": energy.astype(np.float32)}


def counted_showers(count: int, seed: int) -> dict[str, np.ndarray]:
    """As `showers`, in 9 layers of 6 rings. Each cell counts its hits to 10%, so one, two and three are peaks."""
    rng = np.random.default_rng(seed)
    energy = 10 ** rng.uniform(0, 2, count)
    depth = (1 + 0.5 * np.log(energy)) * rng.lognormal(0, 0.15, count)
    layers, rings = np.arange(9) + 0.5, np.arange(6)
    along = layers ** depth[:, None] * np.exp(-0.7 * layers)
    widths = (0.8 + 0.05 * layers) * rng.lognormal(0, 0.1, (count, 1))
    hits = rng.poisson(12 * energy[:, None] * _cell_shares(along, np.exp(-rings / widths[..., None])))
    cells = 0.07 * hits * rng.lognormal(0, 0.1, hits.shape)
    return {"x": cells.astype(np.float32), "energy": energy.astype(np.float32)}


def _cell_shares(along: np.ndarray, across: np.ndarray) -> np.ndarray:
    """`[showers, cells]`, from the profiles over layers and over each layer's rings."""
    shares = (along / along.sum(1, keepdims=True))[..., None] * across / across.sum(2, keepdims=True)
    return shares.reshape(len(shares), -1)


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
