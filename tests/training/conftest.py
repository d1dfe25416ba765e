import pytest

pytest.importorskip("keras", minversion="3")


@pytest.fixture(autouse=True)
def _seeded(tf):
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _unoptimized(tf):
    """These graphs run a few times, which never pays for optimizing them. Those of `test_processes` are."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture(scope="session")
def two(tf):
    """Two mirrored replicas on logical CPUs."""
    from datapipe.training import make_strategy

    return make_strategy(2)
