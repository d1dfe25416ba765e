import pytest

pytest.importorskip("keras", minversion="3")


@pytest.fixture(autouse=True)
def _seeded(tf):
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def two(tf):
    """Two mirrored replicas on logical CPUs."""
    from datapipe.training import make_strategy

    return make_strategy(2)
