"""The calorimeter showers that the guide to them converts."""

from benchmarks.quality_data import showers
from tests.support import write_h5


def write_showers(folder):
    simulated = showers(600, seed=0)
    write_h5(
        folder / "showers.h5", {"showers": simulated["x"], "incident_energies": simulated["energy"][:, None]}
    )
