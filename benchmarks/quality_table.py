"""The quality checks on a real table: pairs of muons from the decays of Z bosons, recorded by CMS."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import datapipe
from datapipe import training

NAMES = ("pt1", "eta1", "phi1", "Q1", "dxy1", "iso1", "pt2", "eta2", "phi2", "Q2", "dxy2", "iso2")
SEEDS = (0, 1, 2)
# zuko learns from so many copies of the table, each with other noise in place of the charges and the zeros.
_COPIES = 8


def muon_pairs(public: Path) -> dict[str, np.ndarray]:
    """A random fifth is the test split. The defaults were tuned within the other four fifths."""
    table = np.loadtxt(public / "cms_zmumu.csv", np.float32, delimiter=",", skiprows=1)[:, 2:]
    test, train = np.split(table[np.random.default_rng(0).permutation(len(table))], [len(table) // 5])
    return {"train": train, "test": test}


def mass(x: np.ndarray) -> np.ndarray:
    """Of each pair, in GeV."""
    pt1, eta1, phi1, _, _, _, pt2, eta2, phi2, *_ = x.T
    return np.sqrt(2 * pt1 * pt2 * (np.cosh(eta1 - eta2) - np.cos(phi1 - phi2)))


def table_model(
    model: str, folder: Path, public: Path, steps: int | None, seeds: Sequence[int] = SEEDS, **options: Any
) -> dict[str, Any]:
    """Each figure for each seed. Beside a flow, zuko's gets the CPU time that `train` took."""
    splits = muon_pairs(public)
    dataset, results = _stored(folder, splits), []
    for seed in seeds:
        train, start = training.train, time.process_time()
        train(
            model,
            dataset,
            folder / f"run-{seed}",
            field="x",
            steps=steps,
            seed=seed,
            progress=False,
            **options,
        )
        seconds = time.process_time() - start
        run = training.load_run(folder / f"run-{seed}")
        report = run.evaluate("test", plot=folder / f"comparison-{seed}.png", derived=mass)
        result = {
            "steps": run.step,
            "training_cpu_seconds": seconds,
            **{name: value for name, value in report.items() if "auc" in name},
            **_judge(run.sample(len(splits["train"]))["samples"], splits["train"]),
        }
        if model == "flow":
            for peer, treat in ZUKO_TREATMENTS.items():
                result |= {f"{peer}_{name}": x for name, x in zuko_peer(splits, treat, seconds, seed).items()}
        results.append(result)
    real = {f"real_{name}": value for name, value in _judge(splits["test"], splits["train"]).items()}
    return {name: [round(result[name], 3) for result in results] for name in results[0]} | real


def _as_a_physicist_would(table: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The preprocessed table, and the way back: logarithms, noise for the charges and zeros, and a standardisation."""
    pt, charge, dxy, iso = (
        [NAMES.index(f"{name}{muon}") for muon in "12"] for name in ("pt", "Q", "dxy", "iso")
    )
    x, uniform = table.copy(), np.random.default_rng(0).random((2, len(table), 2))
    smallest = table[:, iso].min(where=table[:, iso] > 0, initial=np.inf)
    x[:, pt], x[:, dxy] = np.log(x[:, pt]), np.arcsinh(x[:, dxy] / 0.1)
    x[:, charge] += 2 * uniform[0] - 1
    x[:, iso] = np.where(x[:, iso] > 0, np.log(np.maximum(x[:, iso], smallest) / smallest), -2 * uniform[1])
    mean, deviation = x.mean(0), x.std(0)

    def back(mapped: np.ndarray) -> np.ndarray:
        y = (mapped * deviation + mean).astype(np.float64)
        y[:, pt], y[:, dxy] = np.exp(y[:, pt]), 0.1 * np.sinh(y[:, dxy])
        y[:, charge] = np.where(y[:, charge] > 0, 1, -1)
        y[:, iso] = np.where(y[:, iso] > 0, smallest * np.exp(y[:, iso]), 0)
        return y

    return (x - mean) / deviation, back


def _as_our_flow_does(table: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    from datapipe.training.data.columns import choose_columns
    from datapipe.training.data.preprocessor import Preprocessor, standardized

    once = table[: len(table) // _COPIES]
    preprocessor = Preprocessor(standardized(choose_columns(once, "x"), once, None))
    return preprocessor.encode_all(table), lambda mapped: preprocessor.decode(mapped).numpy()


ZUKO_TREATMENTS = {"zuko": _as_a_physicist_would, "zuko_with_our_treatment": _as_our_flow_does}


def zuko_peer(
    splits: dict[str, np.ndarray], treat: Callable[..., Any], cpu_seconds: float, seed: int
) -> dict[str, float]:
    """It is judged by the classifier of `evaluate`."""
    from benchmarks.peers.zuko_flow import spline_flow_samples
    from datapipe.training.runs.evaluation import classifier_auc, fixed_features

    train, test = splits["train"], splits["test"]
    mapped, back = treat(np.tile(train, [_COPIES, 1]))
    samples = back(spline_flow_samples(mapped, len(train), cpu_seconds, seed))
    auc = classifier_auc(fixed_features(test.astype(float)), fixed_features(samples[: len(test)]))
    return {"classifier_auc": auc, **_judge(samples, train)}


def first_step(folder: Path, public: Path, steps: int | None) -> dict[str, Any]:
    """From the command until its first step's checkpoint is there, by the clock."""
    dataset, run = _stored(folder, muon_pairs(public)), folder / "run"
    words = ["train", "flow", dataset, "-o", run, "--field", "x", "--steps", "1", "--quiet"]
    start = time.time()
    subprocess.run([sys.executable, "-m", "datapipe", *words], check=True, stdout=subprocess.DEVNULL)
    return {"seconds_to_first_step": (run / "checkpoints" / "step-00000001.npz").stat().st_mtime - start}


def _stored(folder: Path, splits: dict[str, np.ndarray]) -> Path:
    columns = {
        "x": np.concatenate(list(splits.values())),
        "part": [name for name, rows in splits.items() for _ in rows],
    }
    fields = [datapipe.Field("x", "array", "float32", (len(NAMES),), tracks=NAMES)]
    datapipe.write(columns, folder / "dataset", fields=fields, split_by="part", workers=1, quiet=True)
    return folder / "dataset"


def _judge(samples: np.ndarray, train: np.ndarray) -> dict[str, float]:
    """The distance to the nearest training record, in ranks, would be far below the test split's for copies."""
    from sklearn.neighbors import NearestNeighbors

    def ranks(x: np.ndarray) -> np.ndarray:
        return np.column_stack(list(map(np.searchsorted, np.sort(train.T), x.T))) / len(train)

    charges = samples[:, [NAMES.index("Q1"), NAMES.index("Q2")]]
    nearest = NearestNeighbors(n_neighbors=1).fit(ranks(train)).kneighbors(ranks(samples[:2000]))[0]
    return {
        "unit_charges": float(np.mean(np.abs(charges) == 1)),
        "equal_charges": float(np.mean(charges[:, 0] == charges[:, 1])),
        "mass_interquartile_range": float(np.subtract(*np.quantile(mass(samples), [0.75, 0.25]))),
        "nearest_training_record": float(np.median(nearest)),
    }
