"""The share of its time that a training loop in JAX or PyTorch waits for flipped, shifted, one-hot batches.

It trains a small convolutional network, on a GPU if the framework finds one. *Waiting* is the time in `next`, which a
GPU may spend on the step before. *Slower* compares with the same steps on batches that are on the device already, so it
also has the copy to the device and, on a CPU, the cores that reading takes away.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import datapipe
from benchmarks.readers import MAX_SHIFT
from benchmarks.workloads import WORKLOADS, source_file
from datapipe.transforms import OneHot, ReverseComplement, Shift

_SHARE = 0.02  # of a workload's records
_QUICK_RECORDS = 32
_KERNEL, _POOL, _RATE = 9, 8, 0.01
_WARM_UP_STEPS = 4


class TorchTrainer:
    def __init__(self, channels):
        import torch

        self._torch = torch
        on_gpu = torch.cuda.is_available()
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self.device_name = torch.cuda.get_device_name() if on_gpu else "cpu"
        self._model = torch.nn.Sequential(
            torch.nn.Conv1d(4, channels, _KERNEL, padding="same"),
            torch.nn.ReLU(),
            torch.nn.AvgPool1d(_POOL),
            torch.nn.Conv1d(channels, channels, _KERNEL, padding="same"),
        ).to(self._device)
        self._optimizer = torch.optim.SGD(self._model.parameters(), _RATE)

    def batches(self, dataset, workers, **options):
        # With static shapes, these are the batches that the steps without reading are timed on.
        on_gpu = self._device.type == "cuda"
        return datapipe.torch_batches(
            dataset, workers=workers, pin_memory=on_gpu, static_shapes=True, **options
        )

    def to_device(self, values):
        return self._torch.as_tensor(values).to(self._device, non_blocking=True)

    def step(self, x, y):
        predicted = self._model(x.transpose(1, 2)).mean(dim=(1, 2))
        loss = (predicted - y.reshape(len(y), -1).float().mean(dim=1)).square().mean()
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()


class JaxTrainer:
    def __init__(self, channels):
        # JAX would take most of a GPU's memory, part of which PyTorch holds in this process.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        self.to_device = jax.device_put
        self.device_name = jax.devices()[0].device_kind
        random = np.random.default_rng(0)
        shapes = [(_KERNEL, 4, channels), (_KERNEL, channels, channels)]
        self._weights = jax.device_put([random.normal(0, 0.01, shape).astype(np.float32) for shape in shapes])

        def convolve(x, kernel):
            return jax.lax.conv_general_dilated(
                x, kernel, [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC")
            )

        def loss_of(weights, x, y):
            hidden = jax.nn.relu(convolve(x, weights[0])).reshape(len(x), -1, _POOL, channels).mean(axis=2)
            predicted = convolve(hidden, weights[1]).mean(axis=(1, 2))
            return ((predicted - y.reshape(len(y), -1).astype("float32").mean(axis=1)) ** 2).mean()

        @jax.jit
        def update(weights, x, y):
            loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
            return [weight - _RATE * gradient for weight, gradient in zip(weights, gradients)], loss

        self._update = update

    def batches(self, dataset, workers, **options):
        return datapipe.numpy_batches(dataset, **options)

    def step(self, x, y):
        self._weights, loss = self._update(self._weights, x, y)
        return loss


# Those that fork come first, before JAX has started its threads.
LOOPS = {"torch": (TorchTrainer, 0), "torch-workers": (TorchTrainer, 2), "jax": (JaxTrainer, 0)}


def _train(trainer, inputs):
    """Takes a step on each `(x, y)`. As in a real loop, the host runs one step ahead of the device."""
    previous = 0
    for x, y in inputs:
        loss = trainer.step(x, y)
        float(previous)
        previous = loss
    float(previous)


def measure(trainer, workers, dataset, batching, seconds):
    """Records per second, the share of the time spent in `next`, and how much slower than without reading."""
    transforms = [ReverseComplement(keep=["y"]), Shift(MAX_SHIFT), OneHot()]
    options = {"batching": batching, "transforms": transforms}
    first_of_shape = {}
    for batch in datapipe.numpy_batches(dataset, **options):
        first_of_shape.setdefault(batch["x"].shape, batch)
    resident = {
        shape: [trainer.to_device(batch[key]) for key in "xy"] for shape, batch in first_of_shape.items()
    }
    batches = iter(trainer.batches(dataset, workers, epochs=None, **options))
    _train(trainer, resident.values())  # compiles each shape
    warm_up = itertools.islice(batches, _WARM_UP_STEPS)
    _train(trainer, ([trainer.to_device(batch[key]) for key in "xy"] for batch in warm_up))
    shapes, waits, records = [], [], []

    def fed():
        while not shapes or time.perf_counter() - began < seconds:
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            shapes.append(tuple(batch["x"].shape))
            records.append(int(batch["row_mask"].sum()))
            yield trainer.to_device(batch["x"]), trainer.to_device(batch["y"])

    began = time.perf_counter()
    _train(trainer, fed())
    fed_seconds = time.perf_counter() - began
    began = time.perf_counter()
    _train(trainer, (resident[shape] for shape in shapes))
    resident_seconds = time.perf_counter() - began
    return sum(records) / fed_seconds, sum(waits) / fed_seconds, fed_seconds / resident_seconds - 1


def _dataset(workload, records, folder):
    dataset = folder / f"{workload.name}-{records}" / "datapipe"
    if not dataset.exists():
        datapipe.convert(source_file(workload, records, folder), dataset, list(workload.fields), quiet=True)
    return dataset


def _print_table(folder, args):
    datasets = {}
    for workload in (WORKLOADS[name] for name in args.workloads):
        records = _QUICK_RECORDS if args.quick else int(workload.records * _SHARE)
        datasets[workload] = _dataset(workload, records, folder)
    print("| loop | device | workload | records/s | waiting | slower |\n|---|---|---|--:|--:|--:|")
    for name in (name for name in LOOPS if name in args.loops):
        make_trainer, workers = LOOPS[name]
        trainer = make_trainer(2 if args.quick else args.channels)
        for workload, dataset in datasets.items():
            batching = workload.batch_size or datapipe.Buckets.fit(datapipe.open_records(dataset).lengths)
            rate, waiting, slower = measure(
                trainer, workers, dataset, batching, 0 if args.quick else args.seconds
            )
            cells = [
                name,
                trainer.device_name,
                workload.name,
                f"{rate:,.0f}",
                f"{waiting:.1%}",
                f"{slower:+.1%}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feeding", description=__doc__)
    add = parser.add_argument
    add("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--channels", type=int, default=32, help="the network's width; a wider one waits less (default: 32)")
    add("--seconds", type=float, default=5, help="how long each loop is timed (default: 5)")
    add("--quick", action="store_true", help="one step of a tiny network, to show that it runs")
    add("--folder", type=Path, help="keeps the generated datasets for the next run")
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        _print_table(folder, args)


if __name__ == "__main__":
    main()
