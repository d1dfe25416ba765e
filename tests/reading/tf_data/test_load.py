"""`load` on views and with several labels. tests/reading runs all readers through the common cases."""

import subprocess
import sys

import numpy as np
import pytest

import datapipe
from datapipe import Buckets
from datapipe.reading.tf import load as load_module
from datapipe.tpu_padding import Folding
from datapipe.transforms import OneHot, ReverseComplement, Shift
from tests.support import as_numpy, assert_batches_equal

BUCKETS = Buckets([24, 64, 200], [24, 12, 4])


def flat(batches):
    """Features, labels and weights in one dict for each batch."""
    return as_numpy(
        {(part, key): value for part, values in enumerate(batch) for key, value in values.items()}
        for batch in batches
    )


@pytest.mark.parametrize("group_bytes", [1, 100_000])
def test_a_weighted_view_with_labels_resumes_on_the_batches_of_numpy(tf, reads, monkeypatch, group_bytes):
    monkeypatch.setattr(load_module, "_MOST_GROUP_BYTES", group_bytes)
    view = datapipe.open_records(reads[0]).select(np.arange(200)).weighted(np.tile([0.5, 2.5], 100))
    options = {
        "batching": BUCKETS,
        "fields": ["x"],
        "label": ["per_base", "binned"],
        "weight": "y",
        "transforms": [
            ReverseComplement(),
            lambda batch: batch | {"twice": batch["y"] * 2},
            Shift(2),
            OneHot(),
        ],
        "epochs": 2,
        "start_step": 7,
    }
    dataset = datapipe.load(view, **options)
    expected = flat(datapipe.numpy_batches(view, **options))
    assert len(dataset) == len(expected) == 2 * dataset.steps_per_epoch - 7
    assert_batches_equal(flat(dataset), expected)


def test_parts_of_unlike_shapes_are_each_transformed_by_their_own_rules(tf, tmp_path):
    parts = []
    for tracks in (2, 3):
        values = {"sequence": ["AACG"] * 10, "targets": np.arange(40.0 * tracks).reshape(10, 4, tracks)}
        datapipe.write(values, tmp_path / str(tracks), dna=["sequence"], quiet=True)
        parts.append(datapipe.open_records(tmp_path / str(tracks)))

    def count_tracks(batch):
        return batch | {"tracks": batch["record_id"] * 0 + batch["targets"].shape[-1]}

    options = {"batching": 4, "label": ["targets"], "transforms": [count_tracks]}
    dataset = datapipe.load(datapipe.mix(parts), **options)
    assert dataset.element_spec[1]["targets"].shape.as_list() == [4, 4, None]
    assert_batches_equal(flat(dataset), flat(datapipe.numpy_batches(datapipe.mix(parts), **options)))
    folding = Folding.of(dataset)
    sums = [folding.run(lambda b: tf.reduce_sum(b[1]["targets"]), folding.fold(batch)) for batch in dataset]
    assert sum(sums) == np.arange(80).sum() + np.arange(120).sum()


WITHOUT_TENSORFLOW = """
import pydoc, sys
sys.modules["tensorflow"] = None
import datapipe
from datapipe import *
assert "make_input_fn" in pydoc.render_doc(datapipe) and "dry_run" in pydoc.render_doc(tpu_padding)
for call in (load, stream, lambda path, batching: tpu_padding.pad_to_shape([1], [batching])):
    try:
        call(sys.argv[1], batching=8)
    except ImportError as error:
        print(error)
"""


def test_without_tensorflow_help_works_and_a_call_names_the_extra(reads):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TENSORFLOW, reads[0]], text=True)
    assert printed.count("pip install '.[tf]'") == 3
