"""Other stores of records. Each has a function that writes its copy, which is not timed, and a reader.

All hold base ids, uncompressed, and none checks what it reads. Those that fetch by id get datapipe's plan for free.
"""

import functools
import itertools
import os

import h5py
import numpy as np

from benchmarks.peers.collate import augmented, collate, targets

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1")

# Readers that cannot bucket pad this many reads to the longest of them.
_UNBUCKETED_ROWS = 128


def write_memory_map(rows, y, folder):
    np.save(folder / "x.npy", np.frombuffer(b"".join(rows), np.uint8))
    np.save(folder / "offsets.npy", np.cumsum([0, *map(len, rows)]))
    np.save(folder / "y.npy", y)


def memory_map(job):
    folder = job.folder / "memory_map"
    x, y, offsets = (np.asarray(np.load(folder / f"{name}.npy", "r")) for name in ("x", "y", "offsets"))
    for ids, width in itertools.cycle(job.plan):
        spans = zip(offsets[ids].tolist(), offsets[ids + 1].tolist())
        if job.augmented:
            batch = augmented([x[start:stop].tobytes() for start, stop in spans], width)
        elif job.workload.length:
            batch = x.reshape(-1, width)[ids]
        else:
            batch = np.zeros((len(ids), width), np.uint8)
            for row, (start, stop) in enumerate(spans):
                batch[row, : stop - start] = x[start:stop]
        yield batch, y[ids], len(ids)


def write_hugging_face(rows, y, folder):
    import datasets

    datasets.disable_progress_bars()
    features = datasets.Features({name: datasets.Value("large_binary") for name in "xy"})
    columns = {"x": rows, "y": [target.tobytes() for target in y]}
    datasets.Dataset.from_dict(columns, features).save_to_disk(folder)


def hugging_face(job):
    """`datasets` gathers row by row in Python, so this uses Arrow's own `take` on its table, joined in memory."""
    import datasets

    table = datasets.load_from_disk(job.folder / "hugging_face").data.table.combine_chunks()
    for ids, width in itertools.cycle(job.plan):
        taken = table.take(ids)
        yield collate(job, taken["x"].to_pylist(), width), targets(job, taken["y"].to_pylist()), len(ids)


def write_h5py_loader(rows, y, folder):
    with h5py.File(folder / "records.h5", "w") as file:
        if len(set(map(len, rows))) == 1:
            file["x"] = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        else:
            file.create_dataset("x", data=rows, dtype=h5py.string_dtype("ascii"))
        file["y"] = y


class _Hdf5Batches:
    """Reads a whole batch in one call, from datasets that are not chunked. Each worker opens the file."""

    def __init__(self, job):
        self.job, self.plan = job, job.plan

    @functools.cached_property
    def datasets(self):
        file = h5py.File(self.job.folder / "h5py_loader" / "records.h5")
        return file["x"], file["y"]

    def __len__(self):
        return len(self.plan)

    def __getitem__(self, step):
        ids, width = self.plan[step]
        x, y = (dataset[np.sort(ids)] for dataset in self.datasets)
        if x.ndim == 1 or self.job.augmented:
            x = collate(self.job, [bytes(row) for row in x], width)
        return x, y, len(ids)


def h5py_loader(job, workers):
    from torch.utils.data import DataLoader

    loader = DataLoader(
        _Hdf5Batches(job), batch_size=None, num_workers=workers, persistent_workers=workers > 0
    )
    while True:
        yield from loader


def write_litdata(rows, y, folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_bytes="64MB")
    for number, (row, target) in enumerate(zip(rows, y)):
        cache[number] = target.tobytes() + row
    cache.done()
    cache.merge()


def _split_and_collate(job, records):
    """Of records that are the bytes of the target and then the bases."""
    size = np.empty(job.workload.target_shape, job.workload.target_dtype).nbytes
    rows = [bytes(record[size:]) for record in records]
    y = targets(job, [record[:size] for record in records])
    return collate(job, rows, max(map(len, rows))), y, len(rows)


def _collate_tensors(job, records):
    """Workers hand tensors over in shared memory."""
    import torch

    x, y, count = _split_and_collate(job, records)
    return torch.from_numpy(x), torch.from_numpy(y), count


def litdata(job, workers):
    from litdata import StreamingDataset
    from torch.utils.data import DataLoader

    loader = DataLoader(
        StreamingDataset(str(job.folder / "litdata"), shuffle=True),
        batch_size=job.workload.batch_size or _UNBUCKETED_ROWS,
        collate_fn=functools.partial(_collate_tensors, job),
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    while True:
        yield from loader


def write_grain(rows, y, folder):
    """One record to a group, as Grain advises."""
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(folder / "train.array_record"), "group_size:1,uncompressed")
    for row, target in zip(rows, y):
        writer.write(target.tobytes() + row)
    writer.close()


def grain(job):
    """Without threads, which only slow it on cached files."""
    import grain

    source = grain.sources.ArrayRecordDataSource(
        [job.folder / "grain" / "train.array_record"], reader_options={"index_storage_option": "in_memory"}
    )
    records = grain.MapDataset.source(source).shuffle(seed=0).repeat()
    size = job.workload.batch_size or _UNBUCKETED_ROWS
    batches = records.batch(size, batch_fn=functools.partial(_split_and_collate, job))
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


WRITERS = {
    "memory_map": write_memory_map,
    "hugging_face": write_hugging_face,
    "h5py_loader": write_h5py_loader,
    "litdata": write_litdata,
    "grain": write_grain,
}
