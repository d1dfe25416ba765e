"""`Seeded`, and the draws that all random transforms share."""

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError
from datapipe.transforms import MaskTokens, ReverseComplement, Seeded, Shift
from tests.reading.small_datasets import stored
from tests.support import as_numpy

KEEP_SEEDS = Seeded(lambda batch, seeds: batch | {"seeds": seeds})


def seeds_of(batches, *keys):
    """Each row's id, its values of these keys, and last its seed."""
    rows = []
    for batch in as_numpy(batches):
        assert (batch["seeds"].dtype, batch["seeds"].shape) == (np.uint32, batch["record_id"].shape)
        real = batch["record_id"] >= 0
        rows += zip(*(batch[key][real].tolist() for key in ("record_id", *keys, "seeds")))
    return sorted(rows)


def test_a_seed_follows_from_the_readers_seed_the_epoch_and_the_record(reader, jets):
    def seeds(read=datapipe.numpy_batches, batching=8, epoch=1, **options):
        start = epoch * len(read(jets[0], batching=batching))
        return seeds_of(
            read(
                jets[0],
                batching=batching,
                transforms=[KEEP_SEEDS],
                epochs=epoch + 1,
                start_step=start,
                **options,
            )
        )

    expected = seeds()
    assert seeds(reader, Packing(64, 4)) == expected
    assert sorted(seeds(host_count=2) + seeds(host_index=1, host_count=2)) == expected
    assert len({seed for _, seed in expected + seeds(epoch=0) + seeds(seed=1)}) == 3 * 90


def test_two_seeded_transforms_draw_apart(jets):
    again = Seeded(lambda batch, seeds: batch | {"again": seeds})
    batch = next(datapipe.numpy_batches(jets[0], batching=90, transforms=[KEEP_SEEDS, again]))
    assert (batch["seeds"] != batch["again"]).all()


def test_each_window_has_a_seed_of_its_own(reader, jets):
    options = {"batching": Buckets([4], [32], too_long="split"), "transforms": [KEEP_SEEDS]}
    rows = seeds_of(reader(jets[0], **options), "record_offset")
    windows = sum(-(-len(jet) // 4) for jet in jets[1]["train"]["particles"])
    assert len({seed for *_, seed in rows}) == windows
    assert rows == seeds_of(datapipe.numpy_batches(jets[0], **options), "record_offset")


@pytest.mark.parametrize("name", ["numpy_batches", pytest.param("load", marks=pytest.mark.slow)])
def test_each_repeat_and_each_part_has_a_seed_of_its_own(request, jets, name):
    if name == "load":
        request.getfixturevalue("tf")
    records = datapipe.open_records(jets[0])
    view = datapipe.mix([records.weighted(3), records])
    batches = as_numpy(getattr(datapipe, name)(view, batching=16, fields=["label"], transforms=[KEEP_SEEDS]))
    assert len({seed for _, seed in seeds_of(batches)}) == 4 * 90
    assert set(batches[0]) == {"label", "record_id", "row_mask", "dataset_id", "seeds"}


@pytest.mark.filterwarnings("ignore:.*longer than")
@pytest.mark.parametrize(
    ("transform", "variants"), [(ReverseComplement(), 2), (Shift(1), 3), (MaskTokens(0.5), 16)]
)
def test_equal_windows_and_repeats_are_augmented_differently(tmp_path, transform, variants):
    stored(tmp_path, [Field("x", "dna", "uint8", (None,))], {"x": [np.tile(np.uint8([1, 1, 2, 3]), 200)]})
    records = datapipe.open_records(tmp_path)
    for view, too_long in ((records, "split"), (records.weighted(200), "truncate")):
        (batch,) = datapipe.numpy_batches(
            view, batching=Buckets([4], [200], too_long=too_long), transforms=[transform]
        )
        assert len(np.unique(batch["x"], axis=0)) == variants


def test_a_function_that_returns_no_batch_is_named(jets):
    with pytest.raises(UsageError, match="returned NoneType"):
        next(datapipe.numpy_batches(jets[0], batching=8, transforms=[Seeded(lambda batch, seeds: None)]))
