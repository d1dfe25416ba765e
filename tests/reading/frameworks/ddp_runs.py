"""Runs `train.py` of the working directory: whole in `whole/`, and killed and resumed in `resumed/`.

Importing PyTorch takes seconds, so the ranks are forked from this process, with the variables that torchrun sets.
"""

import itertools
import multiprocessing
import os
import runpy
import signal
import sys

import torch
import torch._dynamo  # every optimizer imports it
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support import free_port


def rank_main(folder, rank, port, killed_at):
    os.setpgid(0, 0)  # so that the kill takes its workers too
    os.chdir(folder)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    steps = itertools.count()

    def count_step(*_):
        if next(steps) == killed_at:
            torch.distributed.barrier()
            os.killpg(0, signal.SIGKILL)

    register_optimizer_step_pre_hook(count_step)
    runpy.run_path("../train.py", run_name="__main__")
    if rank == 0:
        print(folder, next(steps), flush=True)


def run(folder, killed_at=None):
    port, context = free_port(), multiprocessing.get_context("fork")
    ranks = [context.Process(target=rank_main, args=(folder, rank, port, killed_at)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(240)
        rank.kill()
    assert killed_at is not None or [rank.exitcode for rank in ranks] == [0, 0]


if __name__ == "__main__":
    run("whole")
    run("resumed", killed_at=int(sys.argv[1]))
    run("resumed")
