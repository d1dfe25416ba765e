"""That the benchmarks run, and that the peers do the same job. No timing is asserted."""

import numpy as np
import pytest

from benchmarks import converters, readers
from benchmarks.workloads import WORKLOADS, source_file
from tests.support import convert


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("reads", 300), ("windows", 300), ("long", 9)])
def test_the_peers_store_and_read_the_same_records(tf, tmp_path, name, count):
    workload = WORKLOADS[name]
    source = source_file(workload, count, tmp_path)
    expected = sorted(record["x"].tobytes() for record in convert(source, *workload.fields))
    for peer in (converters.rows, converters.slabs):
        peer(source, tmp_path)
        examples = tf.data.TFRecordDataset(list(map(str, tmp_path.glob("*.tfrecord")))).as_numpy_iterator()
        stored = [tf.train.Example.FromString(e).features.feature["x"].bytes_list.value[0] for e in examples]
        assert sorted(stored) == expected
    peer = readers.bucket_by_sequence_length if name == "reads" else readers.batched_then_parsed
    sizes = [next(reader(workload, tmp_path / "dataset", tmp_path)) for reader in (readers.load, peer)]
    assert np.all(np.array(sizes) > 0)
