"""Runs a guide's script in the folders `1/` and `2/`, with so many ranks: once until it is killed, and once resumed.

Importing the frameworks takes seconds, so the ranks are forked from this process, with the variables of torchrun.
Each rank lists the records of its training steps, and saves its model whenever it has taken a step.
"""

import importlib
import itertools
import multiprocessing
import os
import runpy
import signal
import sys

import torch
import torch._dynamo  # every optimizer imports it
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import free_port


def rank_main(script, ranks, rank, port, run, killed_at):
    os.chdir(str(ranks))
    sys.path.insert(0, "..")
    sys.stdout = open(f"{run}-{rank}.out", "w", buffering=1)  # noqa: SIM115
    if ranks > 1 or script == "train.py":
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)
        )
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    steps, models = itertools.count(), []

    def note_step(module, inputs):
        if type(module).__name__ == "JetClassifier" and module.training:
            if next(steps) == killed_at:
                if ranks > 1:
                    torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            models[:] = [module]
            with open(f"{run}-{rank}.ids", "a") as file:
                print(inputs[0]["record_id"].tolist(), file=file)

    register_module_forward_pre_hook(note_step)
    register_optimizer_step_post_hook(lambda *_: torch.save(models[0].state_dict(), f"model-{rank}.pt"))
    runpy.run_path(f"../{script}", run_name="__main__")


def run_ranks(script, ranks, run, killed_at=None):
    port, context = free_port(), multiprocessing.get_context("fork")
    processes = [
        context.Process(target=rank_main, args=(script, ranks, rank, port, run, killed_at))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(240)
        process.kill()
    assert killed_at is not None or [process.exitcode for process in processes] == [0] * ranks


if __name__ == "__main__":
    script, library, killed_at = sys.argv[1:]
    importlib.import_module(library)
    for ranks in (1, 2):
        run_ranks(script, ranks, "killed", int(killed_at))
        run_ranks(script, ranks, "resumed")
