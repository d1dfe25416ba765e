"""A table through `train` and `evaluate`: its columns, derived quantities, the baseline and the plot."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import ks_2samp

import datapipe
from datapipe.training import load_run
from datapipe.training.runs.evaluation import classifier_verdicts
from datapipe.training.runs.mixture import mixture_samples
from datapipe.training.runs.quantities import Quantity, telling_pairs
from tests.training.datasets import model_of, spec_of
from tests.training.formulas import normal
from tests.training.toys import untraced

pytestmark = pytest.mark.slow

NAMES = ("left", "charge", "$right$", "hits")
DERIVED = """
import numpy as np

def gaps(x):
    return {"gap": x[:, 0] - x[:, 2], "root": np.where(x[:, 0] > x[:, 2] - 1, 1.0, np.nan)}
"""


def write_table(folder):
    """`left` and `right` are nearly equal."""
    rng = np.random.default_rng(0)
    left = rng.normal(size=600)
    x = np.c_[left, rng.choice([-1, 1], 600), left + rng.normal(0, 0.05, 600), rng.poisson(6, 600)]
    fields = [datapipe.Field("x", "array", "float32", (4,), tracks=NAMES)]
    columns = {"x": x.astype(np.float32), "part": ["train", "train", "test"] * 200}
    datapipe.write(columns, folder, fields=fields, split_by="part", workers=1, quiet=True)
    return folder


@pytest.fixture(scope="module")
def table(tf, tmp_path_factory):
    """The dataset, and a flow that has learnt nothing and so takes the columns for independent."""
    folder = tmp_path_factory.mktemp("table")
    data = write_table(folder / "data")
    with untraced():
        datapipe.training.train(
            "flow",
            data,
            folder / "run",
            field="x",
            steps=1,
            depth=1,
            width=2,
            learning_rate=1e-12,
            progress=False,
        )
    return data, folder / "run"


@untraced()
def test_train_prints_each_columns_treatment_and_keeps_an_override(cli, table, tmp_path):
    words = ["train", "wgan", table[0], "-o", tmp_path, "--field", "x", "--steps", 1, "--width", 2, "--joint"]
    status, printed = cli(*words, "--discriminator-steps", 1, "--column", "left=bounded:-9:9")
    assert status == 0, printed
    assert "  left     bounded, from -9 up to 9\n  charge   levels -1, 1\n  $right$  plain\n" in printed
    assert "whole numbers" in printed.split("\n  hits")[1].splitlines()[0]
    samples = load_run(tmp_path).sample(200)["samples"]
    assert set(samples[:, 1]) == {-1, 1}
    assert (samples[:, 3] % 1 == 0).all()
    status, printed = cli(*words, "--column", "left=none")
    assert (status, "with --column left=bounded:-9:9, not with --column left=none" in printed) == (2, True)


def test_a_model_that_misses_a_relation_is_shown_up(cli, table, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    (tmp_path / "physics.py").write_text(DERIVED)
    words = ["evaluate", table[1], "--derived", f"{tmp_path}/physics.py:gaps"]
    report = json.loads(cli(*words, "--json", "--plot", tmp_path / "plot.png")[1])
    assert report["gaussian_mixture_auc"] < 0.62 < 0.75 < report["classifier_auc"]
    assert report["classifier_auc_with_derived"] > report["classifier_auc"]
    gap, root = report["derived"].values()
    # The interquartile range of a normal distribution is 1.35 deviations.
    widths = [gap[side]["interquartile_range"] for side in ("real", "generated")]
    assert_allclose(widths, [1.35 * 0.05, 1.35 * 2**0.5], rtol=0.25)
    assert root["real"]["not_finite"] == 0
    assert root["distance"] == pytest.approx(root["generated"]["not_finite"] / 200) and root["distance"] > 0.1

    distances = report["column_distances"]
    assert sorted(distances) == sorted(NAMES)
    assert list(distances.values()) == sorted(distances.values(), reverse=True)
    derived, columns, pairs = (part.axes for part in figures[0].subfigs)
    assert [axes.get_title().split(":")[0] for axes in derived + columns] == ["gap", "root", *distances]
    assert {pairs[0].get_xlabel(), pairs[0].get_ylabel()} == {"left", "$right$"}

    printed = cli(*words)[1]
    assert "A Gaussian mixture is harder to tell from these records than the flow is." in printed
    assert f"{widths[0]:.4g} / {widths[1]:.4g}" in printed
    assert "Did you mean gaps?" in cli(*words[:-1], words[-1].removesuffix("s"))[1]


@pytest.mark.parametrize(
    ("derived", "message"),
    [
        ("mass", "must be a function"),
        (lambda x: {}, "returned none"),
        (lambda x: {"both": x[:, :2]}, r"both is float64 \[200, 2\]. Return .* each of the 200 records"),
        (lambda x: {str(x[0, 0]): x[:, 0]}, "Return the same ones for both"),
    ],
)
def test_a_wrong_function_of_derived_quantities_is_explained(table, derived, message):
    with pytest.raises(datapipe.UsageError, match=message):
        load_run(table[1]).evaluate(derived=derived)


def test_the_mixture_follows_the_label_and_the_condition(tf):
    labels, conditions = np.resize([3, 7], 1000), normal(1000, 1)
    x = np.c_[conditions, labels] + 0.2 * normal(1000, 2, seed=1)
    model = model_of("flow", spec_of([2], "float32", classes=[3, 7], conditions=conditions), x, depth=1)
    rows = {"x": x, "y": labels, "c": conditions, "row_mask": np.ones(1000, bool)}
    errors = mixture_samples(model, [rows], model.context_of(rows).numpy()) - np.c_[conditions, labels]
    assert_allclose(np.quantile(errors, [0.16, 0.5, 0.84], axis=0).T, [[-0.2, 0, 0.2]] * 2, atol=0.06)


def test_a_columns_distance_is_that_of_kolmogorov_and_smirnov():
    real, generated = normal(300).round(1), 0.3 + normal(300, seed=1).round(1)
    assert Quantity("x", real, generated).distance == pytest.approx(ks_2samp(real, generated).statistic)


def test_the_most_telling_pair_is_not_that_of_two_columns_that_are_wrong_alone():
    real, generated = normal(600, 5), normal(600, 5, seed=1)
    real[:, 4] = 0.9 * real[:, 1] + 0.44 * real[:, 4]
    generated[:, [0, 2]] += 0.7
    columns = list(map(Quantity, "abcde", real.T, generated.T))
    ((first, second),) = telling_pairs(columns, classifier_verdicts(real, generated), 1)
    assert (first.name, second.name) == ("b", "e")
