"""`torch_batches` as a loader, and inside others. The expected batches are those of `numpy_batches`."""

import copy
import io
import itertools
import multiprocessing
import time

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, UsageError
from datapipe.transforms import Normalize, Seeded
from tests.support import as_numpy, assert_batches_equal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(fork|worker processes|pin_memory)")]


def add_seeds(batch, seeds):
    return batch | {"seeds": seeds}


def slow_at_times(batch):
    """So that workers overtake each other."""
    time.sleep(0.01 * (batch["record_id"][0] % 3 == 0))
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
def make(torch, jets):
    return lambda **options: datapipe.torch_batches(jets[0], **OPTIONS | options)


@pytest.fixture
def loader(torch):
    def wrap(batches, workers=2, **options):
        return torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers, **options)

    return wrap


def real_rows(batches):
    return [{key: values[batch["row_mask"]] for key, values in batch.items()} for batch in batches]


@pytest.fixture(scope="module")
def epochs(jets):
    batches = datapipe.numpy_batches(jets[0], **OPTIONS)
    return [real_rows(batches.epoch(epoch)) for epoch in range(4)]


@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"workers": 1, "pin_memory": True}], ids=str)
def test_it_gives_plain_dicts_of_tensors_and_leaves_the_random_state_alone(torch, make, epochs, options):
    batches, random_state = make(**options), torch.get_rng_state()
    first = next(iter(batches))
    assert (type(first), type(first["w"]), type(first["name"])) == (dict, torch.Tensor, np.ndarray)
    assert_batches_equal(as_numpy(batches) + as_numpy(batches), epochs[0] + epochs[1])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_static_shapes_keep_the_filler(make, jets):
    expected = list(datapipe.numpy_batches(jets[0], **OPTIONS))
    assert_batches_equal(as_numpy(make(static_shapes=True)), expected)


def test_a_rank_with_no_record_gets_one_filler_row_with_real_features(torch, jets):
    ((features, _, weight),) = datapipe.torch_batches(
        jets[0], batching=200, label="label", shuffle=False, host_index=1, host_count=2
    )
    assert (features["record_id"].tolist(), weight.tolist()) == ([-1], [0])
    particles = features["particles"][0, : features["particles_length"][0]]
    np.testing.assert_array_equal(particles, jets[1]["train"]["particles"][0])


@pytest.mark.parametrize(("workers", "later_workers"), [(0, 2), (3, 0)])
def test_the_state_of_every_step_resumes_exactly(torch, make, epochs, workers, later_workers):
    batches, count = make(workers=workers), len(epochs[0])
    states = [batches.state_dict() for _ in range(2) for _ in batches]
    assert [state["step"] for state in states] == list(range(1, 2 * count + 1))
    for done in (1, count, count + 4):
        torch.save(states[done - 1], file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed = make(workers=later_workers)
        resumed.load_state_dict(state)
        next(iter(resumed))
        assert (len(resumed), resumed.state_dict()) == (count, state)
        rest = [batch for _ in range(state["epoch"], 3) for batch in as_numpy(resumed)]
        assert_batches_equal(rest, [*itertools.chain(*epochs[:3])][done:])


def test_a_loop_that_names_its_epochs_resumes_from_the_first_or_from_that_of_the_state(make, epochs):
    batches = make()
    batches.set_epoch(1)
    states = [batches.state_dict() for _ in batches]
    for done, first_epoch in itertools.product((4, len(states)), (0, 1)):
        assert states[done - 1]["epoch"] == 1
        resumed, rest = make(), []
        resumed.load_state_dict(states[done - 1])
        for epoch in range(first_epoch, 3):
            resumed.set_epoch(epoch)
            rest += as_numpy(resumed)
        assert_batches_equal(rest, epochs[1][done:] + epochs[2])


def test_a_look_within_a_loop_changes_neither_the_state_nor_the_next_epoch(make, epochs):
    batches = make()
    for done, _ in enumerate(batches, 1):
        next(iter(batches))
        assert batches.state_dict()["step"] == done
    assert_batches_equal(as_numpy(batches), epochs[1])


def test_a_loop_without_end_resumes_across_epochs(make, epochs):
    batches = make(epochs=None)
    first = as_numpy(itertools.islice(batches, len(epochs[0]) + 2))
    resumed = make(epochs=3)
    resumed.load_state_dict(batches.state_dict())
    assert_batches_equal(first + as_numpy(resumed), [*epochs[0], *epochs[1], *epochs[2]])


@pytest.mark.parametrize(
    "other",
    [{"seed": 1}, {"split": "test"}, {"batching": 17}, {"batching": Buckets([30], [16], top_up=True)}],
)
def test_the_state_of_other_batches_is_refused(torch, jets, other):
    state = datapipe.torch_batches(jets[0], batching=16).state_dict()
    with pytest.raises(UsageError, match="batches would differ"):
        datapipe.torch_batches(jets[0], **{"batching": 16} | other).load_state_dict(state)


def test_the_state_of_another_version_of_the_plan_begins_its_epoch_again_and_says_so(make, epochs):
    batches = make()
    state = batches.state_dict() | {"step": 2 * 50 + 7, "epoch": None, "steps_per_epoch": 50}
    del state["plan"]
    with pytest.warns(UserWarning, match="Epoch 2 begins again.*first 7 steps"):
        batches.load_state_dict(state)
    assert_batches_equal(as_numpy(batches), epochs[2])


def test_a_copy_goes_on_by_itself(make, epochs):
    batches = make()
    as_numpy(batches)
    assert_batches_equal(as_numpy(copy.deepcopy(batches)) + as_numpy(batches), 2 * epochs[1])


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {}),
        (3, {}),
        (2, {"persistent_workers": True, "prefetch_factor": 1}),
        (2, {"persistent_workers": True, "prefetch_factor": 3, "multiprocessing_context": "spawn"}),
    ],
    ids=["no workers", "forked", "persistent", "spawned"],
)
def test_inside_a_loader_loops_go_on_and_a_look_does_not_count(torch, make, loader, epochs, workers, options):
    batches = make()
    data = loader(batches, workers, **options)

    def loop(count=None):
        torch.manual_seed(0)  # which gives all loops' workers the same seeds
        return as_numpy(itertools.islice(data, count))

    assert_batches_equal(loop(1) + loop() + loop(1), [epochs[0][0], *epochs[0], epochs[1][0]])
    assert_batches_equal(loop(9) + loop(), epochs[1][:9] + epochs[2])
    batches.set_epoch(1)
    assert_batches_equal(loop() + loop(), epochs[1] + epochs[2])


def test_loops_go_on_that_workers_read_wholly_ahead_unless_ranks_could_disagree(torch, jets, loader):
    planned = datapipe.numpy_batches(jets[0], batching=45, epochs=3)
    data = loader(datapipe.torch_batches(jets[0], batching=45), 3)
    assert_batches_equal([batch for _ in range(3) for batch in as_numpy(data)], list(planned))
    with pytest.raises(UsageError, match="Call set_epoch before each"):
        list(loader(datapipe.torch_batches(jets[0], batching=46, host_index=0, host_count=2), 3))


def test_workers_share_a_view_that_is_read_in_blocks_by_two_ranks(loader, jets):
    view = datapipe.open_records(jets[0], ["train", "test"]).weighted(1.5)
    options = {"batching": 16, "shuffle_window": 1, "host_index": 1, "host_count": 2, "epochs": 2}
    batches = datapipe.torch_batches(view, static_shapes=True, **options)
    assert_batches_equal(as_numpy(loader(batches)), list(datapipe.numpy_batches(view, **options)))


def test_the_state_is_refused_only_behind_a_loaders_workers(make, loader):
    batches = make()
    assert [batches.state_dict()["step"] for _ in itertools.islice(loader(batches, 0), 3)] == [1, 2, 3]
    next(iter(loader(batches, 1)))
    with pytest.raises(UsageError, match=r"workers=N\) itself"):
        batches.state_dict()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_would_add_an_axis_is_refused(torch, make, workers):
    with pytest.raises(UsageError, match="pass batch_size=None"):
        next(iter(torch.utils.data.DataLoader(make(), num_workers=workers)))
    unwrapping = torch.utils.data.DataLoader(
        make(), num_workers=workers, collate_fn=lambda batches: batches[0]
    )
    assert next(iter(unwrapping))["w"].ndim == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_the_stateful_loader_of_torchdata_resumes_too(make, epochs, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    data, resumed = (
        stateful.StatefulDataLoader(make(), batch_size=None, num_workers=workers) for _ in range(2)
    )
    first = as_numpy(data) + as_numpy(itertools.islice(data, 3))
    resumed.load_state_dict(data.state_dict())
    assert_batches_equal(first + as_numpy(resumed) + as_numpy(resumed), [*itertools.chain(*epochs[:3])])


def test_what_accelerate_would_divide_or_skip_is_refused(make, loader):
    accelerate = pytest.importorskip("accelerate.data_loader")
    for dispatches in (True, False):
        prepared = accelerate.prepare_data_loader(
            loader(make(), 0), num_processes=1, put_on_device=True, dispatch_batches=dispatches
        )
        with pytest.raises(UsageError, match="no DataLoader and no prepare"):
            list(prepared)
    for batches in (make(), loader(make(), 0)):
        with pytest.raises(UsageError, match="load_state_dict"):
            list(accelerate.skip_first_batches(batches, 2))


def test_what_the_stock_trainer_of_transformers_would_lose_or_miscount_is_refused(torch, make, tmp_path):
    transformers = pytest.importorskip("transformers")
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, remove_unused_columns=False)
    trainer = transformers.Trainer(torch.nn.Linear(1, 1), args, train_dataset=make())
    with pytest.raises(UsageError, match="return it from get_train_dataloader"):
        trainer.train()
    with pytest.raises(UsageError, match="Replace its evaluate"):
        trainer.evaluation_loop(make(host_index=0, host_count=2), "Evaluation")


def test_ranks_that_are_forked_with_a_reader_share_its_rows_and_not_its_loops(
    torch, make, loader, epochs, tmp_path
):
    batches, context = make(), multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def run(rank):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=rank, world_size=2)
        if rank == 0:
            next(iter(loader(batches)))
        for turn in range(2):  # one after the other
            if turn == rank:
                loops = (loader(batches), batches)
                results.put(
                    [[i for i in batch["record_id"].tolist() if i >= 0] for loop in loops for batch in loop]
                )
            torch.distributed.barrier()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        ranks = [context.Process(target=run, args=(rank,)) for rank in range(2)]
        for rank in ranks:
            rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    joined = [first + second for first, second in zip(results.get(), results.get(), strict=True)]
    assert joined == [batch["record_id"].tolist() for batch in epochs[0] + epochs[1]]


def test_lightnings_way_to_name_an_epoch_moves_only_a_shuffled_loop_of_one_epoch(make, epochs):
    train, valid = make(), make(shuffle=False)
    for batches in (train, valid):
        batches.sampler.set_epoch(2)
    assert_batches_equal(as_numpy(train), epochs[2])
    assert valid.state_dict()["step"] == 0
    with pytest.raises(UsageError, match="Leave out epochs"):
        make(epochs=None).sampler.set_epoch(0)


def test_ranks_that_would_all_read_everything_are_refused(make, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    batches = make()
    with pytest.raises(UsageError, match="Call init_process_group first"):
        next(iter(batches))


def test_predict_takes_tensors_that_have_a_gradient(torch, jets):
    scale = torch.tensor(2.0, requires_grad=True)
    found = datapipe.predict(
        lambda batch: (scale * torch.from_numpy(batch["label"])).bfloat16(), jets[0], batching=16
    )
    np.testing.assert_array_equal(found, np.float32(2 * jets[1]["train"]["label"]), strict=True)
