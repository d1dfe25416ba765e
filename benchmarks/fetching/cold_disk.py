"""An epoch from outside the page cache, against reading the shards front to back."""

import os
from functools import partial

from benchmarks.fetching.epochs import WINDOW, batching_for, in_turns, print_rates, read_epoch, shards_of
from benchmarks.workloads import warmed


def evict(shards):
    for shard in shards:
        with open(shard, "rb") as file:
            os.fsync(file.fileno())  # pages that are not yet written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def front_to_back(shards):
    for shard in shards:
        warmed(shard)


def measure(datasets, turns):
    if not hasattr(os, "posix_fadvise"):
        print("\nThe cold disk is skipped: this system cannot drop a file from its page cache.")
        return
    for name, dataset in datasets.items():
        shards = shards_of(dataset)
        epoch = partial(read_epoch, dataset, batching_for(name, dataset))
        contestants = {
            "front to back": partial(front_to_back, shards),
            f"shuffle_window={WINDOW}": partial(epoch, shuffle_window=WINDOW),
            "no option": epoch,
        }
        times = in_turns(contestants, turns, partial(evict, shards))
        # What the processor allows, whatever the disk does.
        cached = {"no option, cached": epoch}
        times |= in_turns(cached, turns, partial(front_to_back, shards))
        print_rates(f"{name}, cold", sum(shard.stat().st_size for shard in shards), times)
