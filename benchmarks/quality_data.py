"""Synthetic data for the quality benchmark, and measures of samples that owe nothing to the models."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np

import datapipe

MOTIF = "TGACTCAG"


def dataset_of(folder: Path, splits: Mapping[str, Mapping[str, Sequence]]) -> Path:
    """Converts arrays by split and name; lists of strings become DNA."""
    folder.mkdir(parents=True, exist_ok=True)
    fields = set()
    with h5py.File(folder / "source.h5", "w") as file:
        for split, arrays in splits.items():
            for name, values in arrays.items():
                dna = isinstance(values[0], str)
                file.create_dataset(
                    f"{split}/{name}", data=values, dtype=h5py.string_dtype() if dna else None
                )
                fields.add(f"{name}={{split}}/{name}" + ",dna" * dna)
    datapipe.convert(
        folder / "source.h5", folder / "dataset", sorted(fields), splits=list(splits), quiet=True
    )
    return folder / "dataset"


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
