"""The quality checks of the GANs."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import datapipe
from benchmarks import quality_data as data
from benchmarks.quality_runs import judge_showers, trained
from datapipe import training

SAMPLES = 1000


def _as_floats(images: np.ndarray) -> np.ndarray:
    """Digits at 16 x 16, from -1 to 1."""
    import tensorflow as tf

    return tf.image.resize(images / 8 - 1, [16, 16]).numpy()


def acgan(
    folder: Path, public: Path, steps: int | None, precision: str = "float32", floats: bool = False
) -> dict[str, Any]:
    """A support vector machine, fitted to the real training images alone, judges the samples."""
    from sklearn.svm import SVC

    splits = data.digits(public)
    if floats:
        splits = {name: {**split, "x": _as_floats(split["x"])} for name, split in splits.items()}
    run = trained("acgan", splits, folder, steps, label="y", precision=precision)
    drawn = run.sample(SAMPLES)
    fake, real, held_out = (
        images.reshape(len(images), -1).astype(float)
        for images in (drawn["samples"], splits["train"]["x"], splits["test"]["x"])
    )
    judge = SVC().fit(real, splits["train"]["y"])
    spreads = data.spread_within_classes(fake, drawn["labels"]) / data.spread_within_classes(
        real, splits["train"]["y"]
    )
    nearest = data.nearest_distances(fake, real)
    return {
        "steps": run.step,
        "agreement": judge.score(fake, drawn["labels"]),
        "judge_on_test": judge.score(held_out, splits["test"]["y"]),
        "spread": spreads.mean(),
        "spread_of_worst_class": spreads.min(),
        "copies": int((nearest < 1e-3).sum()),
        "nearest_training_image": np.median(nearest),
        "nearest_training_image_for_test": np.median(data.nearest_distances(held_out, real)),
    }


def acgan_condition(folder: Path, public: Path, steps: int | None, **options: Any) -> dict[str, Any]:
    """Digits with their total ink as the condition, and no label."""
    splits = {
        name: {"x": split["x"], "ink": split["x"].sum((1, 2, 3), np.float32)}
        for name, split in data.digits(public).items()
    }
    run = trained("acgan", splits, folder, steps, condition="ink", **options)
    drawn = run.sample(like="test")
    ink = drawn["samples"].sum((1, 2, 3), np.float32)
    return {"steps": run.step, "correlation_with_condition": np.corrcoef(ink, drawn["conditions"])[0, 1]}


def wgan_digits(
    folder: Path, public: Path, steps: int | None, side: int = 8, **options: Any
) -> dict[str, Any]:
    """Without labels. A support vector machine, fitted to the real training images, names each sample's digit."""
    import tensorflow as tf
    from sklearn.svm import SVC

    splits = data.digits(public)
    if side != 8:
        for split in splits.values():
            split["x"] = tf.image.resize(split["x"] * 15.9, [side, side]).numpy().astype(np.uint8)
    run = trained(
        "wgan", {name: {"x": split["x"]} for name, split in splits.items()}, folder, steps, **options
    )
    fake, real = (
        x.reshape(len(x), -1).astype(float) for x in (run.sample(SAMPLES)["samples"], splits["train"]["x"])
    )
    shares = np.bincount(SVC().fit(real, splits["train"]["y"]).predict(fake), minlength=10) / SAMPLES
    return {
        "steps": run.step,
        "share_of_rarest_digit": shares.min(),
        "share_of_commonest_digit": shares.max(),
        "copies": int((data.nearest_distances(fake, real) < 1e-3).sum()),
        "classifier_auc": run.evaluate("test", plot=folder / "comparison.png")["classifier_auc"],
    }


def showers(
    model: str, folder: Path, public: Path, steps: int | None, shape: tuple[int, ...] = (40,), **options: Any
) -> dict[str, Any]:
    """As vectors, or as images of layers by rings."""
    splits = {"train": data.showers(30_000, seed=0), "test": data.showers(10_000, seed=1)}
    shaped = {name: split | {"x": split["x"].reshape(-1, *shape)} for name, split in splits.items()}
    run = trained(model, shaped, folder, steps, condition="energy", **options)
    samples = run.sample(like="test")["samples"]
    return {"steps": run.step, **judge_showers(splits["test"], samples.reshape(len(samples), -1))}


def wgan_signal(folder: Path, public: Path, steps: int | None, **options: Any) -> dict[str, Any]:
    train, test = data.signal_windows(public)
    run = trained("wgan", {"train": {"x": train}, "test": {"x": test}}, folder, steps, **options)
    drawn = run.sample(like="train")
    samples = [sample[:length] for sample, length in zip(drawn["samples"], drawn["lengths"])]
    result = {"steps": run.step}
    for suffix, windows in (("", samples), ("_in_real", train)):
        result[f"median_spread{suffix}"] = float(np.median([window.std() for window in windows]))
        result[f"mean_step{suffix}"] = float(np.mean([np.abs(np.diff(window)).mean() for window in windows]))
    return result | {"classifier_auc": run.evaluate("test", plot=folder / "comparison.png")["classifier_auc"]}


def wgan(folder: Path, public: Path, steps: int | None, **options: Any) -> dict[str, Any]:
    sequences = data.planted_motif(4000, seed=0)
    run = trained("wgan", {"train": {"x": sequences}}, folder, steps, **options)
    drawn = run.sample(SAMPLES)
    samples = [datapipe.dna.decode(ids[:length]) for ids, length in zip(drawn["samples"], drawn["lengths"])]
    chain = data.markov_samples(sequences, drawn["lengths"], order=3, seed=0)
    places = [s.index(data.MOTIF) / (len(s) - len(data.MOTIF)) for s in samples if data.MOTIF in s]
    return {
        "steps": run.step,
        "with_motif": len(places) / SAMPLES,
        "markov_with_motif": np.mean([data.MOTIF in sample for sample in chain]),
        "distinct": len(set(samples)) / SAMPLES,
        "copies": len(set(samples) & set(sequences)),
        "motif_places_by_quarter": np.histogram(places, 4, (0, 1))[0].tolist(),
        "distinct_6mers": _distinct_kmers(samples),
        "distinct_6mers_in_real": _distinct_kmers(sequences[:SAMPLES]),
    }


def _distinct_kmers(sequences: list[str], k: int = 6) -> int:
    return len({sequence[at : at + k] for sequence in sequences for at in range(len(sequence) - k + 1)})


def buckets(folder: Path, public: Path, steps: int | None) -> dict[str, Any]:
    """Real bases that the wgan trains on in a second, reading included, once every shape is compiled.

    Buckets are timed over an epoch. With one shape every step costs the same, so 40 steps are enough.
    """
    from datapipe.training.runs.config import RunConfig
    from datapipe.training.runs.train import make_trainer

    dataset, result = folder / "dataset", {}
    datapipe.convert(public / "nanopore_reads.h5", dataset, ["x=sequence,dna"], quiet=True)
    for name, shapes, timed in (("buckets", 8, steps or -1), ("one_shape", 1, steps or 40)):
        training.train("wgan", dataset, folder / name, field="x", steps=1, max_shapes=shapes, progress=False)
        config = RunConfig.read(str(folder / name))
        _, trainer = make_trainer(config, None, training.make_strategy(), xla=True)
        batches = datapipe.load(dataset, batching=config.batching)
        one_of_each, start = {tuple(batch["x"].shape): batch for batch in batches}, time.perf_counter()
        for batch in one_of_each.values():
            float(trainer.step(batch)["generator"])
        result[f"{name}_compile_seconds"] = round(time.perf_counter() - start)
        bases, start = 0, time.perf_counter()
        for batch in batches.take(timed):
            float(trainer.step(batch)["generator"])
            bases += int(batch["x_length"].numpy().sum())
        result[f"{name}_bases_per_second"] = round(bases / (time.perf_counter() - start))
    return result | {"ratio": result["buckets_bases_per_second"] / result["one_shape_bases_per_second"]}
