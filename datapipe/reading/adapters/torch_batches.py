"""`torch_batches`: the planned batches for PyTorch's `DataLoader`. PyTorch is imported by the call."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from datapipe._core.extras import require
from datapipe.dataset.records import PathOrRecords, as_records
from datapipe.errors import UsageError
from datapipe.reading.batches import Batches
from datapipe.reading.options import Batching, Label, ReadOptions, Transforms

if TYPE_CHECKING:
    from datapipe.reading.adapters.torch_dataset import TorchBatches


def torch_batches(
    path: PathOrRecords,
    split: str | Sequence[str] = "train",
    *,
    batching: Batching,
    fields: Sequence[str] | None = None,
    label: Label = None,
    weight: str | None = None,
    transforms: Transforms = (),
    shuffle: bool = True,
    shuffle_window: int | None = None,
    seed: int = 0,
    epochs: int | None = 1,
    start_step: int = 0,
    drop_remainder: bool = False,
    host_index: int | None = None,
    host_count: int | None = None,
) -> "TorchBatches":
    """The batches of `numpy_batches` as tensors, for `DataLoader(batches, batch_size=None, num_workers=N)`.

    With any number of workers, each record comes once in an epoch and in the planned order. Call `set_epoch(n)`
    before each epoch; `state_dict()` and `load_state_dict(state)` resume within one. Text stays a NumPy array of
    bytes objects.

    Args:
        path: the dataset's folder (local, `gs://` or `s3://`), or records or a view from `open_records`.
        split: the split to read from that folder, or a list of splits.
        batching: `Buckets`, `Packing`, or a batch size. Batch sizes are global: each rank gets a share of the rows.
        fields: the names of the fields to read; by default all.
        label: a field to set apart, a key that a transform adds, or a list of these. Each batch is then
            `(features, label, weight)`, with weight 0 on filler rows and padding.
        weight: a field that multiplies the weight: one number for each record, or for each position of the label.
        transforms: from `datapipe.transforms`, or functions from a dict of NumPy arrays to another. Workers that
            are spawned must be able to import them.
        shuffle: whether each epoch has an order of its own.
        shuffle_window: mix only about this many shards at a time, and read them in large blocks. Each worker
            fetches every block, so use few workers with it.
        seed: fixes the order, the crops and the draws of random transforms. Give all ranks the same.
        epochs: how many epochs one `for` loop covers until `set_epoch` is called. None has no end.
        start_step: the first step, counted from step 0 of epoch 0.
        drop_remainder: leave out each bucket's last, partial batch instead of completing it with filler rows.
        host_index: this process's rank. By default that of `torch.distributed`, or 0 without it.
        host_count: the world size, which must divide the batch sizes. By default that of `torch.distributed`, or 1.

    Example:
        batches = datapipe.torch_batches("reads", batching=32)
        loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
        for epoch in range(3):
            batches.set_epoch(epoch)
            for batch in loader:
                print(batch["sequence"].shape)
    """
    require("torch", "torch")
    from datapipe.reading.adapters.torch_dataset import TorchBatches

    host_index, host_count = _rank_and_world_size(host_index, host_count)
    options = ReadOptions(
        batching=batching,
        fields=fields,
        label=label,
        weight=weight,
        transforms=transforms,
        shuffle=shuffle,
        shuffle_window=shuffle_window,
        seed=seed,
        epochs=None,
        start_step=start_step,
        drop_remainder=drop_remainder,
        host_index=host_index,
        host_count=host_count,
    )
    return TorchBatches(Batches(as_records(path, split), options), epochs)


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is not None and world_size is not None:
        return rank, world_size
    if world_size == 1:
        return 0, 1
    distributed = require("torch.distributed", "torch")
    if distributed.is_available() and distributed.is_initialized():
        found_rank, found_size = distributed.get_rank(), distributed.get_world_size()
    elif os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']!r} and torch.distributed is not initialized, so every rank "
            "would read all records. Call init_process_group first, or pass host_index and host_count."
        )
    else:
        found_rank, found_size = 0, 1
    return found_rank if rank is None else rank, found_size if world_size is None else world_size
