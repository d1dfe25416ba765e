"""Trains the built-in models at their defaults, and measures what they learnt.

    python -m benchmarks.quality [CHECK]... [--data DIR] [--steps N] [--keep DIR]

Each check prints one line of JSON. Nothing is chosen by a test split: the last step's average is scored.
"""

import argparse
import functools
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import datapipe
from benchmarks import quality_data as data
from datapipe import training

SAMPLES = 1000


def _trained(model: str, dataset: Path, folder: Path, steps: int | None, **options: Any) -> Any:
    training.train(model, dataset, folder / "run", field="x", steps=steps, progress=False, **options)
    return training.load_run(folder / "run")


def _digits(public: Path) -> dict[str, dict[str, np.ndarray]]:
    with h5py.File(public / "digits.h5") as file:
        return {
            split: {"x": file[split]["image"][:], "y": file[split]["label"][:]} for split in ("train", "test")
        }


def _as_floats(images: np.ndarray) -> np.ndarray:
    """Digits at 16 x 16, from -1 to 1."""
    import tensorflow as tf

    return tf.image.resize(images / 8 - 1, [16, 16]).numpy()


def acgan(
    folder: Path, public: Path, steps: int | None, precision: str = "float32", floats: bool = False
) -> dict[str, Any]:
    """A support vector machine, fitted to the real training images alone, judges the samples."""
    from sklearn.svm import SVC

    splits = _digits(public)
    if floats:
        splits = {name: {**split, "x": _as_floats(split["x"])} for name, split in splits.items()}
    run = _trained("acgan", data.dataset_of(folder, splits), folder, steps, label="y", precision=precision)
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


def flow_on(folder: Path, steps: int | None, train: Any, test: Any, **options: Any) -> dict[str, Any]:
    run = _trained(
        "flow",
        data.dataset_of(folder, {"train": {"x": train}, "test": {"x": test}}),
        folder,
        steps,
        **options,
    )
    return {"steps": run.step, "bits_per_dim": run.evaluate("test")["bits_per_dim"]}


def flow_digits(folder: Path, public: Path, steps: int | None, **options: Any) -> dict[str, Any]:
    splits = _digits(public)
    return flow_on(folder, steps, splits["train"]["x"], splits["test"]["x"], **options)


def flow_noise(folder: Path, public: Path, steps: int | None) -> dict[str, Any]:
    """No model can beat the entropy, so a lower figure would show a wrong density."""
    noise = np.random.default_rng(0).integers(0, 16, (5000, 8, 8, 1), np.uint8)
    return flow_on(folder, steps, noise[:4000], noise[4000:]) | {"entropy": 4.0}


def flow_dna(folder: Path, public: Path, steps: int | None) -> dict[str, Any]:
    test, entropy = data.sticky_chain(500, seed=1)
    return flow_on(folder, steps, data.sticky_chain(4000, seed=0)[0], test) | {"entropy": entropy}


def wgan(folder: Path, public: Path, steps: int | None, **options: Any) -> dict[str, Any]:
    sequences = data.planted_motif(4000, seed=0)
    run = _trained("wgan", data.dataset_of(folder, {"train": {"x": sequences}}), folder, steps, **options)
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
    from datapipe.training.builtin.runs.run_config import RunConfig
    from datapipe.training.builtin.train_model import make_trainer

    dataset, result = folder / "dataset", {}
    datapipe.convert(public / "nanopore_reads.h5", dataset, ["x=sequence,dna"], quiet=True)
    for name, shapes, timed in (("buckets", 8, steps or -1), ("one_shape", 1, steps or 40)):
        training.train("wgan", dataset, folder / name, field="x", steps=1, max_shapes=shapes, progress=False)
        description = RunConfig.read(str(folder / name))
        trainer = make_trainer(description, None, training.make_strategy(), xla=True)
        batches = datapipe.load(dataset, batching=description.batching)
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


CHECKS = {
    "acgan": acgan,
    "acgan-bfloat16": functools.partial(acgan, precision="mixed_bfloat16"),
    "acgan-float16": functools.partial(acgan, precision="mixed_float16"),
    "acgan-floats": functools.partial(acgan, floats=True),
    "flow-digits": flow_digits,
    "flow-noise": flow_noise,
    "flow-dna": flow_dna,
    "wgan": wgan,
    "wgan-no-landmarks": functools.partial(wgan, landmarks=0),
    "buckets": buckets,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
    parser.add_argument(
        "--data", type=Path, default="../shared/data", help="holds digits.h5 and nanopore_reads.h5"
    )
    parser.add_argument("--steps", type=int, help="in place of each model's default")
    parser.add_argument("--keep", type=Path, help="leave the datasets and runs in this folder")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"there is no check {', '.join(sorted(unknown))}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in args.checks or CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            start = time.perf_counter()
            result = CHECKS[name](Path(args.keep or scratch) / name, args.data, args.steps)
        result = {
            key: round(value, 4) if isinstance(value, float) else value for key, value in result.items()
        }
        print(
            json.dumps({"check": name, **result, "seconds": round(time.perf_counter() - start)}), flush=True
        )


if __name__ == "__main__":
    main()
