"""`torch_batches` in a real `DataLoader`. The expected batches are those of `numpy_batches`."""

import io
import itertools
import pickle
import time

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, UsageError
from datapipe.transforms import Normalize, Seeded
from tests.support import as_numpy, assert_batches_equal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")]


def add_seeds(batch, seeds):
    return batch | {"seeds": seeds}


def slow_at_times(batch):
    """So that workers overtake each other."""
    time.sleep(0.02 * (batch["record_id"][0] % 3 == 0))
    return batch


OPTIONS = {
    "batching": Buckets([10, 30], [12, 8]),
    "transforms": [Normalize("particles"), Seeded(add_seeds), slow_at_times],
    "seed": 3,
}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def loader(torch):
    def make(batches, workers=2, **options):
        return torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers, **options)

    return make


@pytest.fixture(scope="module")
def epochs(jets):
    batches = datapipe.numpy_batches(jets[0], **OPTIONS)
    return [list(batches.epoch(epoch)) for epoch in range(3)]


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {}),
        (3, {}),
        (2, {"persistent_workers": True}),
        (2, {"persistent_workers": True, "multiprocessing_context": "spawn"}),
    ],
    ids=["no workers", "forked", "persistent", "spawned"],
)
def test_any_workers_give_the_planned_batches_and_follow_the_epoch(loader, jets, epochs, workers, options):
    batches = datapipe.torch_batches(jets[0], **OPTIONS)
    data = loader(batches, workers, **options)
    assert_batches_equal(as_numpy(data), epochs[0])
    for epoch in (2, 1):
        as_numpy(itertools.islice(data, 3))  # a loop that is left early
        assert batches.state_dict()["step"] % len(data) == 3
        batches.set_epoch(epoch)
        assert_batches_equal(as_numpy(data), epochs[epoch])
        assert batches.state_dict()["step"] == (epoch + 1) * len(data)


def test_workers_share_a_view_that_is_read_in_blocks_by_two_ranks(loader, jets):
    view = datapipe.open_records(jets[0], ["train", "test"]).weighted(1.5)
    options = {"batching": 16, "shuffle_window": 1, "host_index": 1, "host_count": 2, "epochs": 2}
    expected = list(datapipe.numpy_batches(view, **options))
    assert_batches_equal(as_numpy(loader(datapipe.torch_batches(view, **options))), expected)


@pytest.mark.parametrize(("workers", "later_workers"), [(0, 2), (3, 0), (2, 3)])
def test_the_state_of_every_step_resumes_exactly(torch, loader, jets, epochs, workers, later_workers):
    batches, states, count = datapipe.torch_batches(jets[0], **OPTIONS), [], len(epochs[0])
    batches.set_epoch(1)
    for batch in loader(batches, workers):
        assert isinstance(batch["particles"], torch.Tensor)
        states.append(batches.state_dict())
    assert [state["step"] for state in states] == list(range(count + 1, 2 * count + 1))
    for done in (4, count):
        torch.save(states[done - 1], file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed, rest = datapipe.torch_batches(jets[0], **OPTIONS), []
        resumed.load_state_dict(state)
        for epoch in range(state["epoch"], 3):
            resumed.set_epoch(epoch)
            rest += as_numpy(loader(resumed, later_workers))
        assert_batches_equal(rest, epochs[1][done:] + epochs[2])


@pytest.mark.parametrize("workers", [0, 3])
def test_only_the_first_whole_loop_after_a_resume_is_short(loader, jets, epochs, workers):
    batches = datapipe.torch_batches(jets[0], **OPTIONS)
    batches.load_state_dict(batches.state_dict() | {"step": len(batches) - 1})
    data = loader(batches, workers)
    assert_batches_equal(as_numpy(data) + as_numpy(data), epochs[0][-1:] + epochs[0])


def test_a_loop_without_end_resumes_across_epochs(loader, jets, epochs):
    batches = datapipe.torch_batches(jets[0], epochs=None, **OPTIONS)
    first = as_numpy(itertools.islice(loader(batches), len(epochs[0]) + 2))
    resumed = datapipe.torch_batches(jets[0], epochs=3, **OPTIONS)
    resumed.load_state_dict(batches.state_dict())
    assert_batches_equal(first + as_numpy(loader(resumed)), [*epochs[0], *epochs[1], *epochs[2]])


def test_labels_come_as_tensors_and_count_as_used(torch, loader, jets):
    batches = datapipe.torch_batches(jets[0], batching=16, label=["label", "charge"])
    for step, (features, labels, weights) in enumerate(loader(batches), 1):
        assert (labels["charge"].dtype, weights["label"].dtype) == (torch.int8, torch.float32)
        assert features["name"][0] == b"jet %d" % features["record_id"][0]
        assert batches.state_dict()["step"] == step


def test_batches_that_are_pinned_ahead_of_the_loop_do_not_count(torch, loader, jets, monkeypatch):
    """Without an accelerator a loader pins nothing, so this does what its pinning thread would."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    batches = datapipe.torch_batches(jets[0], batching=16)
    ahead = [batch.pin_memory() for batch in loader(batches, 1)]
    assert batches.state_dict()["step"] == 0
    assert set(dict(**ahead[1])) >= {"particles", "record_id"}
    assert batches.state_dict()["step"] == 2


def test_a_batch_can_be_rebuilt_and_saved_as_a_dict(loader, jets):
    batch = next(iter(loader(datapipe.torch_batches(jets[0], batching=16), 1)))
    for copy in (batch, type(batch)(batch.items())):
        saved = pickle.loads(pickle.dumps(copy))
        assert (type(saved), saved["w"].tolist()) == (dict, batch["w"].tolist())


def test_a_collate_function_that_hides_the_progress_gets_a_warning(loader, jets):
    batches = datapipe.torch_batches(jets[0], batching=16)
    next(iter(loader(batches, 1, collate_fn=lambda batch: batch["w"])))
    with pytest.warns(UserWarning, match="count the steps yourself"):
        batches.state_dict()


def test_the_stateful_loader_of_torchdata_resumes_too(jets, epochs):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        batches = datapipe.torch_batches(jets[0], **OPTIONS)
        batches.set_epoch(1)
        return stateful.StatefulDataLoader(batches, batch_size=None, num_workers=2)

    data, resumed = make(), make()
    first = as_numpy(itertools.islice(data, 3))
    resumed.load_state_dict(data.state_dict())
    assert_batches_equal(first + as_numpy(resumed), epochs[1])


@pytest.mark.parametrize("other", [{"seed": 1}, {"split": "test"}, {"batching": 17}])
def test_the_state_of_another_plan_is_refused(torch, jets, other):
    state = datapipe.torch_batches(jets[0], batching=16).state_dict()
    with pytest.raises(UsageError, match="batches would differ"):
        datapipe.torch_batches(jets[0], **{"batching": 16} | other).load_state_dict(state)


def test_ranks_that_would_all_read_everything_are_refused(torch, jets, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="Call init_process_group first"):
        datapipe.torch_batches(jets[0], batching=16)


def test_predict_takes_tensors_that_have_a_gradient(torch, jets):
    scale = torch.tensor(2.0, requires_grad=True)
    found = datapipe.predict(
        lambda batch: (scale * torch.from_numpy(batch["label"])).bfloat16(), jets[0], batching=16
    )
    np.testing.assert_array_equal(found, np.float32(2 * jets[1]["train"]["label"]), strict=True)
