"""`numpy_batches` by step and by epoch, and in other processes and threads."""

import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import datapipe
from datapipe import Buckets
from datapipe._core.processes import core_count
from datapipe.transforms import OneHot, Shift
from tests.support import assert_batches_equal, real_ids, wait_until

OPTIONS = {"batching": Buckets([24, 64, 200], [24, 12, 7]), "transforms": [Shift(2, keep="own")], "seed": 4}


def test_any_step_or_epoch_is_that_of_the_loop(reads):
    batches = datapipe.numpy_batches(reads[0], epochs=3, **OPTIONS)
    whole, count = list(batches), batches.steps_per_epoch
    steps = [2 * count, 0, count - 1, -1, 5]
    assert_batches_equal([batches[step] for step in steps], [whole[step] for step in steps])
    one_epoch = datapipe.numpy_batches(reads[0], **OPTIONS)
    assert_batches_equal([batch for epoch in range(3) for batch in one_epoch.epoch(epoch)], whole)
    assert_batches_equal(list(one_epoch) + list(one_epoch), whole[: 2 * count])
    with pytest.raises(IndexError, match="Raise epochs"):
        one_epoch[count]


def test_the_epoch_that_holds_the_start_step_begins_there(reads):
    whole = list(datapipe.numpy_batches(reads[0], batching=100, epochs=3))
    resumed = datapipe.numpy_batches(reads[0], batching=100, epochs=None, start_step=8)
    assert len(resumed.epoch(1)) == 4
    assert_batches_equal([*resumed.epoch(1), *resumed.epoch(2)], whole[8:])


@pytest.mark.parametrize("window", [None, 2])
def test_a_pickled_reader_goes_on_where_it_was(reads, window):
    batches = datapipe.numpy_batches(reads[0], shuffle_window=window, **OPTIONS)
    next(batches)
    copy = pickle.loads(pickle.dumps(batches))
    assert_batches_equal([next(copy), *copy], [batches[1], *batches.epoch(1)])


def test_wherever_ctrl_c_lands_in_next_the_batch_comes_with_the_following_call(reads):
    """An interrupt comes after a call or at the start of a function, so this raises one at each of those in turn."""
    batches = datapipe.numpy_batches(reads[0], batching=1, fields=["y"], shuffle=False)
    ids, interrupts = [], 0
    for due in range(120):
        events = itertools.count()

        def interrupt(frame, event, _, due=due, events=events):
            is_ours = frame.f_globals["__name__"].startswith("datapipe.")
            if is_ours and event in ("call", "c_return") and next(events) == due:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            ids += next(batches)["record_id"].tolist()
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.setprofile(None)
        ids += next(batches)["record_id"].tolist()
    assert interrupts > 5 and ids == list(range(len(ids)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("window", [None, 2])
def test_a_forked_child_goes_on_while_the_parent_reads_ahead(reads, window):
    batches = datapipe.numpy_batches(reads[0], shuffle_window=window, epochs=3, **OPTIONS)
    whole = list(datapipe.numpy_batches(reads[0], shuffle_window=window, epochs=3, **OPTIONS))
    next(batches)

    def read():
        assert_batches_equal([next(batches) for _ in whole[1:]], whole[1:])

    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_threads_that_share_a_reader_get_each_batch_once(reads):
    batches = datapipe.numpy_batches(reads[0], batching=4)
    with ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(lambda _: next(batches), range(150)))
    assert sorted(real_ids(taken)) == list(range(600))


PROGRAM = """
import sys, threading, time, datapipe
def slowly(batch):
    time.sleep(float(sys.argv[2]))
    print("transformed", flush=True)
    return batch
batches = datapipe.numpy_batches(sys.argv[1], batching=4, transforms=[slowly])
next(batches)
def train():
    threading.main_thread().join()
    print(sum(1 for _ in iter(lambda: next(batches, None), None)), "more")
"""


def run(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.mark.slow
def test_a_thread_reads_on_after_the_main_thread_has_returned(reads):
    assert run(PROGRAM + "threading.Thread(target=train).start()", reads[0], 0.002).endswith("149 more\n")


@pytest.mark.slow
def test_a_program_ends_without_waiting_for_batches_that_it_will_not_use(reads):
    assert run(PROGRAM, reads[0], 0.2).count("transformed") < 32


ENDING_PROGRAM = """
import os, sys, threading, datapipe
os.environ["NUMBA_DISABLE_JIT"] = "1"
sys.stderr, calls, is_stuck, is_reading = sys.stdout, [], threading.Event(), threading.Event()
def hang(batch):
    calls.append(1)
    if len(calls) > 1:
        is_stuck.set()
        threading.Event().wait()
    return batch
def prefetch():
    for _ in datapipe.numpy_batches(sys.argv[1], batching=4, transforms=[dict], epochs=None):
        is_reading.set()
batches = datapipe.numpy_batches(sys.argv[1], batching=4, transforms=[hang])
next(batches)
threading.Thread(target=prefetch, daemon=True).start()
print(is_stuck.wait(60), is_reading.wait(60))
"""


@pytest.mark.slow
def test_a_program_ends_in_silence_while_a_call_hangs_and_a_daemon_thread_reads(reads):
    assert run(ENDING_PROGRAM, reads[0]) == "True True\n"


def test_the_first_batch_comes_after_one_call_of_a_slow_transform(reads):
    calls, has_first = [], threading.Event()

    def slow(batch):
        calls.append(not calls or has_first.wait(30))
        return batch

    batches = datapipe.numpy_batches(reads[0], batching=4, transforms=[slow])
    next(batches)
    finished = len(calls)
    has_first.set()
    assert finished == 1


def test_after_an_error_the_same_step_comes_again(reads):
    failures = [OSError("once")]

    def failing(batch):
        if batch["record_id"][0] == 200 and failures:
            raise failures.pop()
        return batch

    batches = datapipe.numpy_batches(reads[0], batching=100, shuffle=False, transforms=[failing])
    taken = [next(batches), next(batches)]
    with pytest.raises(OSError, match="once"):
        next(batches)
    assert real_ids(taken + [next(batches) for _ in range(4)]) == list(range(600))


def test_large_batches_are_made_only_a_few_ahead(reads):
    made = []

    def expand(batch):
        made.append(True)
        return {"large": np.empty(10 << 20, np.uint8)}

    for taken, _ in enumerate(datapipe.numpy_batches(reads[0], batching=20, transforms=[expand]), 1):
        time.sleep(0.002)
        assert len(made) <= taken + 1 + min(core_count(), 8)
    assert len(made) == 30


def test_a_batch_that_is_kept_is_never_overwritten_by_later_ones(reads):
    """Large arrays reuse the memory of those that are gone. Here only a view of each remains."""
    options = {"batching": 100, "fields": ["x"], "epochs": 3}
    kept = [
        batch["x"][1:, ::2] for batch in datapipe.numpy_batches(reads[0], transforms=[OneHot()], **options)
    ]
    table = np.eye(6, 4, -1)
    for found, plain in zip(kept, datapipe.numpy_batches(reads[0], **options), strict=True):
        np.testing.assert_array_equal(found, table[plain["x"][1:, ::2]])


def test_batches_are_made_ahead_in_the_background(reads):
    made_by = []

    def note(batch):
        made_by.append(threading.current_thread())
        return batch

    batches = datapipe.numpy_batches(reads[0], batching=4, transforms=[note])
    next(batches)
    wait_until(lambda: len(made_by) > 10)
    assert threading.current_thread() not in made_by
