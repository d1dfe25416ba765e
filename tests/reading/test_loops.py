"""Each loop over any reader goes on to the next epoch. The expected batches come from one long loop."""

import itertools
import time

import numpy as np
import pytest

import datapipe
from tests.reading.small_datasets import stored_arrays

STEPS = 12
WITH_EPOCHS = ["numpy_batches", "torch_batches", "load", "stream"]


def slow(names):
    return [name if name == "numpy_batches" else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return stored_arrays(tmp_path_factory.mktemp("loops"), x=np.arange(4 * STEPS))


class Reader:
    """Gives the steps of the batches of a loop."""

    def __init__(self, request, folder, name):
        if name == "torch_batches":
            pytest.importorskip("torch")
        elif name != "numpy_batches":
            request.getfixturevalue("tf")
        self.make = lambda **options: getattr(datapipe, name)(folder, batching=4, **options)
        whole = (datapipe.stream if name == "stream" else datapipe.numpy_batches)(
            folder, batching=4, epochs=9
        )
        self._step_of = {tuple(np.asarray(batch["x"])): step for step, batch in enumerate(whole)}

    def steps(self, batches, count=None):
        return [self._step_of[tuple(np.asarray(batch["x"]))] for batch in itertools.islice(batches, count)]


@pytest.fixture
def reader(request, folder):
    return Reader(request, folder, request.param)


def epochs(first, count=1):
    return list(range(first * STEPS, (first + count) * STEPS))


@pytest.mark.parametrize("reader", slow([*WITH_EPOCHS, "keras_batches"]), indirect=True)
def test_loops_go_on_and_one_that_is_left_early_counts_but_a_look_does_not(reader):
    batches = reader.make()
    assert reader.steps(batches, 1) == reader.steps(batches, 1) == [0]
    assert reader.steps(batches) == epochs(0)
    assert reader.steps(batches, 1) == [STEPS]
    assert reader.steps(batches, 2) == epochs(1)[:2]
    assert reader.steps(batches) == epochs(2)
    batches.set_epoch(7)
    assert reader.steps(batches) + reader.steps(batches) == epochs(7, 2)
    assert len(batches) == STEPS


@pytest.mark.parametrize("reader", slow(WITH_EPOCHS), indirect=True)
def test_a_loop_of_several_epochs_or_without_end_is_followed_by_new_ones(reader):
    batches = reader.make(epochs=2)
    assert reader.steps(batches) + reader.steps(batches) == epochs(0, 4)
    endless = reader.make(epochs=None, start_step=3)
    assert reader.steps(endless, 2 * STEPS) == list(range(3, 2 * STEPS + 3))
    assert reader.steps(endless, STEPS) + reader.steps(endless, STEPS) == epochs(3, 2)


@pytest.mark.parametrize("reader", slow([*WITH_EPOCHS, "keras_batches"]), indirect=True)
def test_without_shuffling_loops_repeat_with_their_random_draws(reader):
    def add_seeds(batch, seeds):
        return batch | {"seeds": seeds}

    batches = reader.make(shuffle=False, transforms=[datapipe.transforms.Seeded(add_seeds)])
    first, second = ([np.asarray(batch["seeds"]).tolist() for batch in batches] for _ in range(2))
    assert first == second


@pytest.mark.parametrize("reader", slow(["numpy_batches", "torch_batches"]), indirect=True)
def test_only_the_first_loop_begins_at_the_start_step_and_a_named_epoch_changes_none(reader):
    batches = reader.make(start_step=5)
    assert reader.steps(batches.epoch(3)) == epochs(3)
    assert reader.steps(batches) + reader.steps(batches) == epochs(0, 2)[5:]
    assert reader.steps(reader.make(epochs=2, start_step=2 * STEPS)) == []


@pytest.mark.parametrize("reader", slow(["load"]), indirect=True)
def test_a_dataset_whose_length_is_that_of_a_resumed_loop_refuses_a_longer_one(tf, reader):
    dataset = reader.make(start_step=5)
    assert reader.steps(dataset) == epochs(0)[5:]
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass epochs=None"):
        reader.steps(dataset)


@pytest.mark.parametrize("reader", slow(["load"]), indirect=True)
def test_a_distributed_dataset_goes_on_although_its_strategy_takes_batches_ahead(tf, reader, folder):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    dataset = datapipe.distribute(strategy, folder, batching=4)

    def steps(count=None):
        return reader.steps(({"x": tf.concat(batch["x"].values, 0)} for batch in dataset), count)

    look = iter(dataset)
    next(look)
    time.sleep(0.2)
    assert steps() + steps(5) + steps() == epochs(0) + epochs(1)[:5] + epochs(2)
    dataset.set_epoch(1)
    assert steps() == epochs(1)
