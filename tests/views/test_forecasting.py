"""The guide to forecasting, on the real file."""

import numpy as np
import pytest

from tests.project.test_docs import steps_of
from tests.support import ROOT

GUIDE = ROOT / "docs/guides/forecasting.md"


@pytest.mark.slow
def test_the_guide_gets_the_errors_of_plain_slicing_and_states_them(
    shared, tmp_path, monkeypatch, without_beam
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ETTh1.csv").symlink_to(shared("ETTh1.csv"))
    page = {}
    exec("\n".join(steps_of(GUIDE)), page)

    x = np.loadtxt("ETTh1.csv", delimiter=",", skiprows=1, usecols=range(1, 8))
    train, valid, _ = np.split((x - x[:10452].mean(axis=0)) / x[:10452].std(axis=0), [10452, 13936])
    train, valid = (
        np.lib.stride_tricks.sliding_window_view(s, 120, axis=0).reshape(-1, 120) for s in (train, valid)
    )
    weights = np.linalg.lstsq(train[:, :24], train[:, 24:], rcond=None)[0]
    assert page["errors"][24] == pytest.approx(
        np.mean((valid[:, :24] @ weights - valid[:, 24:]) ** 2), rel=1e-4
    )
    for figure in (*page["errors"].values(), page["test_error"]):
        assert f"{figure:.2f}" in GUIDE.read_text()
    assert sum(file.stat().st_size for file in (tmp_path / "ett").iterdir()) < 1.1 * len(x) * (7 * 4 + 8)
