"""Small files in the formats that docs/writing.md has recipes for."""

import dataclasses
import datetime
import importlib.util
import uuid

import numpy as np


def write_stand_ins(folder):
    import pyarrow
    import pyarrow.parquet

    random = np.random.default_rng(0)
    images, labels = random.random((50, 8, 8), np.float32), random.integers(0, 10, 50)
    np.save(folder / "images.npy", images)
    np.save(folder / "labels.npy", labels)
    np.savez(folder / "images.npz", image=images, label=labels)
    lengths = random.integers(5, 40, 50)
    reads = {
        "sequence": ["".join(random.choice(list("ACGT"), length)) for length in lengths],
        "quality": [random.integers(0, 40, length, np.uint8) for length in lengths],
        "label": labels.astype(np.int32),
    }
    pyarrow.parquet.write_table(pyarrow.table(reads), folder / "reads.parquet", row_group_size=20)
    if importlib.util.find_spec("pod5"):
        _write_pod5(folder / "reads.pod5", [random.integers(0, 999, 100 * n, np.int16) for n in lengths])


def _write_pod5(path, signals):
    import pod5

    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    blank = {
        field.name: field.type() for field in dataclasses.fields(pod5.RunInfo) if field.type in (str, int)
    }
    run = pod5.RunInfo(
        **blank, acquisition_start_time=start, protocol_start_time=start, context_tags={}, tracking_id={}
    )
    with pod5.Writer(path) as writer:
        for number, signal in enumerate(signals):
            read = pod5.Read(
                read_id=uuid.UUID(int=number + 1),
                pore=pod5.Pore(channel=1, well=1, pore_type="pore"),
                calibration=pod5.Calibration(offset=10, scale=0.25),
                read_number=number,
                start_sample=0,
                median_before=0,
                end_reason=pod5.EndReason(pod5.EndReasonEnum.UNKNOWN, forced=False),
                run_info=run,
                signal=signal,
            )
            writer.add_read(read)
