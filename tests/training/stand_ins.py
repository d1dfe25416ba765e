"""The calorimeter showers and the table of muons that the guide to training converts."""

import numpy as np

from benchmarks.quality_data import showers
from tests.support import write_h5


def write_showers(folder):
    simulated = showers(600, seed=0)
    write_h5(
        folder / "showers.h5", {"showers": simulated["x"], "incident_energies": simulated["energy"][:, None]}
    )


def write_muons(folder):
    rng = np.random.default_rng(0)
    table = rng.uniform(0, 3, (150, 14))
    table[:, [5, 11]] = rng.choice([-1, 1], (150, 2))
    np.savetxt(folder / "cms_zmumu.csv", table, delimiter=",", header="Run,Event,...")
