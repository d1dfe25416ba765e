"""That the benchmarks' peers do the same job as datapipe. No timing is asserted."""

import itertools

import numpy as np
import pytest

import datapipe
from benchmarks import reading
from benchmarks.peers import collate, converters
from benchmarks.readers import Job
from benchmarks.workloads import WORKLOADS, source_file


@pytest.fixture(scope="module", params=["reads", "windows"])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    workload = WORKLOADS[request.param]
    source = source_file(workload, 256, folder)
    datapipe.convert(source, folder / "datapipe", workload.fields, quiet=True)
    reading.write_copies(workload, source, folder, ["memory_map", "h5py_loader", "grain"])
    return Job(workload, folder, augmented=False)


def stored(job):
    return {(record["x"].tobytes(), record["y"].tobytes()) for record in datapipe.open_records(job.dataset)}


def test_the_script_converts_the_same_records(tf, job, tmp_path):
    converters.slabs(next(job.folder.glob("*.h5")), tmp_path)
    examples = tf.data.TFRecordDataset(list(map(str, tmp_path.glob("*.tfrecord")))).as_numpy_iterator()
    written = [tf.train.Example.FromString(e).features.feature["x"].bytes_list.value[0] for e in examples]
    assert sorted(written) == sorted(x for x, _ in stored(job))


@pytest.mark.parametrize("name", ["numpy_batches", "memory_map", "h5py_loader", "grain", "tf.data"])
def test_a_reader_gives_the_stored_records_and_counts_them_right(tf, job, name):
    if name == "tf.data":
        name = "batched_then_parsed" if job.workload.length else "bucket_by_sequence_length"
    records = stored(job)
    for x, y, count in itertools.islice(reading.CONTESTANTS[name](job), 3):
        rows = [
            (a.tobytes().rstrip(b"\0"), b.tobytes()) for a, b in zip(np.asarray(x), np.asarray(y)) if a.any()
        ]
        assert len(rows) == count > 0
        assert set(rows) <= records


def test_the_peers_augment_a_record_in_the_ways_that_datapipe_does(job):
    record = datapipe.open_records(job.dataset)[0]["x"]
    theirs = {row.tobytes() for row in collate.augmented([record.tobytes()] * 300, len(record))}
    transforms = [
        datapipe.transforms.ReverseComplement(),
        datapipe.transforms.Shift(3),
        datapipe.transforms.OneHot(),
    ]
    first = datapipe.open_records(job.dataset).select([0])
    batches = datapipe.numpy_batches(first, batching=1, transforms=transforms, epochs=300, fields=["x"])
    assert {batch["x"].tobytes() for batch in batches} == theirs
