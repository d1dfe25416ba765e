"""The quality checks of the flow."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import quality_data as data
from benchmarks.quality_runs import judge_showers, trained


def flow_on(folder: Path, steps: int | None, train: Any, test: Any, **options: Any) -> dict[str, Any]:
    run = trained("flow", {"train": {"x": train}, "test": {"x": test}}, folder, steps, **options)
    report = run.evaluate("test", plot=folder / "comparison.png")
    return {
        "steps": run.step,
        "bits_per_dim": report["bits_per_dim"],
        "classifier_auc": report["classifier_auc"],
    }


def flow_digits(folder: Path, public: Path, steps: int | None, **options: Any) -> dict[str, Any]:
    splits = data.digits(public)
    return flow_on(folder, steps, splits["train"]["x"], splits["test"]["x"], **options)


def flow_noise(folder: Path, public: Path, steps: int | None) -> dict[str, Any]:
    """No model can beat the entropy, so a lower figure would show a wrong density."""
    noise = np.random.default_rng(0).integers(0, 16, (5000, 8, 8, 1), np.uint8)
    return flow_on(folder, steps, noise[:4000], noise[4000:]) | {"entropy": 4.0}


def flow_dna(folder: Path, public: Path, steps: int | None) -> dict[str, Any]:
    test, entropy = data.sticky_chain(500, seed=1)
    return flow_on(folder, steps, data.sticky_chain(4000, seed=0)[0], test) | {"entropy": entropy}


def showers(
    folder: Path,
    public: Path,
    steps: int | None,
    count: int = 30_000,
    simulate: Any = data.showers,
    **options: Any,
) -> dict[str, Any]:
    splits = {"train": simulate(count, seed=0), "test": simulate(count // 3, seed=1)}
    run = trained("flow", splits, folder, steps, condition="energy", **options)
    return {
        "steps": run.step,
        **judge_showers(splits["test"], run.sample(like="test")["samples"]),
        "classifier_auc": run.evaluate("test", plot=folder / "comparison.png")["classifier_auc"],
    }


def known_density(
    folder: Path, public: Path, steps: int | None, count: int = 20_000, **options: Any
) -> dict[str, Any]:
    """The truth is taken on the same records, so that chance hardly moves the gap."""
    (train, _), (test, truth) = data.known_density(count, seed=0), data.known_density(count, seed=1)
    run = trained("flow", {"train": train, "test": test}, folder, steps, condition="c", **options)
    bits = run.evaluate("test", plot=folder / "comparison.png")["bits_per_dim"]
    return {"steps": run.step, "bits_per_dim": bits, "truth": truth, "gap": bits - truth}


def one_digit(
    folder: Path, public: Path, steps: int | None, digit: int = 3, **options: Any
) -> dict[str, Any]:
    """The Gaussian has a full covariance, shrunk by the rule of Ledoit and Wolf."""
    from sklearn.covariance import LedoitWolf
    from sklearn.metrics import roc_auc_score

    splits = data.digits(public)
    train, test = splits["train"]["x"][splits["train"]["y"] == digit], splits["test"]["x"]
    run = trained("flow", {"train": {"x": train}, "test": {"x": test}}, folder, steps, **options)
    distances = LedoitWolf().fit(train.reshape(len(train), -1)).mahalanobis(test.reshape(len(test), -1))
    is_digit = splits["test"]["y"] == digit
    return {
        "steps": run.step,
        "auc": roc_auc_score(is_digit, run.score("test")["score"]),
        "gaussian_auc": roc_auc_score(is_digit, -distances),
    }


def signal(folder: Path, public: Path, steps: int | None, **options: Any) -> dict[str, Any]:
    """The samples are whole numbers, so the flow's figure is an upper bound on their bits."""
    train, test = data.signal_windows(public)
    return flow_on(folder, steps, train, test, **options) | {
        "autoregressive": data.autoregressive_bits(train, test)
    }
