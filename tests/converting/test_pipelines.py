"""`ReadHDF5` and `WriteDataset` in a Beam pipeline of the user's own."""

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import datapipe
from datapipe.beam_jobs import ReadHDF5, WriteDataset
from tests.converting.jobs import values_in
from tests.support import assert_rows_equal, column, contents, ids_of, random_reads, write_h5

pytestmark = pytest.mark.slow


def test_a_users_own_steps_stand_between_reading_and_writing(tmp_path):
    values = random_reads(100)

    def keep_and_mirror(slab):
        slab = slab.with_field("gc", [np.isin(x, (2, 3)).sum() for x in slab["x"]]).select(slab["y"] > 0)
        mirror = slab.with_field("x", [ids[::-1] for ids in slab["x"]], dna=True).in_split("mirror")
        return [slab, slab, mirror]

    source = write_h5(tmp_path / "reads.h5", values)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        slabs = pipeline | ReadHDF5(source, ["x=x,dna", "y=y", "own=own"], length_field="own")
        slabs | beam.FlatMap(keep_and_mirror) | WriteDataset(tmp_path / "out", num_shards=2)
    kept = [text for text, y in zip(values["x"], values["y"]) if y > 0]
    gc = [text.count(b"G") + text.count(b"C") for text in kept]
    records = datapipe.open_records(tmp_path / "out")
    assert column(records, "gc") == gc * 2
    assert records.schema.length_field == "own"
    mirror = column(datapipe.open_records(tmp_path / "out", "mirror"), "x")
    assert [datapipe.dna.decode(ids).encode() for ids in mirror] == [text[::-1] for text in kept]
    assert not list((tmp_path / "out").glob(".*"))


def test_dicts_from_several_sources_make_one_dataset_and_are_counted(tmp_path):
    reads = [text * 20 for text in random_reads(50)["x"]]
    (tmp_path / "reads.txt").write_text(
        "".join(f"{n} {text.decode()}\n" for n, text in enumerate(reads[:49]))
    )

    def parse(line):
        number, text = line.split()
        return {"sequence": text, "y": int(number), "v": [1.0]}

    pipeline = beam.Pipeline(FnApiRunner())
    lines = pipeline | beam.io.ReadFromText(str(tmp_path / "reads.txt")) | beam.Map(parse)
    last = pipeline | beam.Create([{"y": 49, "v": [2.0, 3.0], "sequence": reads[49]}])
    writing = WriteDataset(tmp_path / "out", dna=["sequence"], split="test", compress=True)
    (lines, last) | beam.Flatten() | writing
    result = pipeline.run()

    records = datapipe.open_records(tmp_path / "out", "test")
    assert sorted(column(records, "y")) == list(range(50))
    assert_rows_equal(column(records, "sequence"), [ids_of(reads[y]) for y in column(records, "y")])
    assert records.schema["v"].variable
    assert records.schema["sequence"].compressed
    counters = {
        counter.key.metric.name: counter.committed for counter in result.metrics().query()["counters"]
    }
    size = sum(shard.stat().st_size for shard in tmp_path.glob("out/*.tfrecord"))
    assert counters == {"records_read": 50, "records_written": 50, "bytes_read": size, "bytes_written": size}


def test_dicts_can_be_appended(tmp_path):
    datapipe.write({"y": np.arange(2, dtype=np.int8)}, tmp_path, quiet=True)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | beam.Create([{"y": 7}]) | WriteDataset(tmp_path, append=True)
    assert values_in(tmp_path) == [0, 1, 7]


def test_the_folder_is_locked_while_the_pipeline_runs(tmp_path):
    out, refusal = tmp_path / "out", tmp_path / "refusal"

    def intrude(record):
        try:
            datapipe.write({"y": [0]}, out, overwrite=True, quiet=True)
        except datapipe.DatapipeError as error:
            refusal.write_text(str(error))
        return record

    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | beam.Create([{"y": 1}]) | beam.Map(intrude) | WriteDataset(out)
    assert "Another job" in refusal.read_text()
    assert values_in(out) == [1]
    datapipe.write({"y": [2]}, out, overwrite=True, quiet=True)


@pytest.mark.parametrize(
    ("elements", "step", "message"),
    [
        ([{"y": 1}, {"y": "one"}], dict, "A record, field y: it is text"),
        ([1], int, "takes dicts or the Slab objects of ReadHDF5, not int"),
        ([], dict, "no records to write"),
        ([0], lambda number: {"y": 1 / number}, "division by zero"),
    ],
)
def test_a_failed_pipeline_keeps_the_old_dataset_and_frees_the_folder(tmp_path, elements, step, message):
    datapipe.write({"y": [5]}, tmp_path, quiet=True)
    before = contents(tmp_path)
    with pytest.raises(Exception, match=message), beam.Pipeline(FnApiRunner()) as pipeline:
        records = pipeline | beam.Create(elements) | beam.Map(lambda element: step(element))
        records | WriteDataset(tmp_path, overwrite=True)
    assert values_in(tmp_path) == [5]
    datapipe.write({"y": [5]}, tmp_path, overwrite=True, quiet=True)
    assert contents(tmp_path) == before
