"""Columns and statistics that come from what converting has stored, and not from the shards."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import datapipe
from datapipe._core.moments import Sums
from datapipe.beam_jobs.job import Limits
from datapipe.format import extract
from datapipe.format.manifest import DamageError, read_manifest
from datapipe.transforms import Normalize
from tests.converting.jobs import run_job
from tests.format.handmade import flip, write_part
from tests.support import contents, write_h5


def made_up(count, seed):
    random = np.random.default_rng(seed)
    records = [
        {
            "image": random.integers(0, 256, (3, 20, 24), np.uint8),
            "signal": random.normal(1e9, 2, (number % 90, 2)),
            "track": np.where(random.random((300, 5)) < 0.9, 0, random.random((300, 5))).astype(np.float16),
            "label": number % 7,
            "name": f"read {seed}-{number}" * (number % 2),
        }
        for number in range(count)
    ]
    records[5]["signal"][:2, 1] = np.nan, -np.inf
    return records


def assert_statistics(found, arrays, axis):
    values = np.moveaxis(np.concatenate(arrays), axis, 0).astype(np.float64)
    values = values.reshape(len(values), -1)
    assert found.non_finite.tolist() == (~np.isfinite(values)).sum(axis=1).tolist()
    values[np.isinf(values)] = np.nan
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(found, name), getattr(np, f"nan{name}")(values, axis=1), rtol=1e-7)


def remove_shards(folder, pattern="*.tfrecord"):
    for shard in folder.glob(pattern):
        shard.unlink()


@pytest.mark.parametrize("compress", [False, True])
def test_columns_and_statistics_need_no_shard_also_after_an_append(tmp_path, compress):
    first, second = made_up(100, 0), made_up(30, 1)
    datapipe.write(first, tmp_path, num_shards=3, compress=compress, quiet=True)
    datapipe.write(second, tmp_path, append=True, quiet=True)
    batches = datapipe.numpy_batches(tmp_path, batching=1, fields=["image"], shuffle=False)
    remove_shards(tmp_path)
    records, written = datapipe.open_records(tmp_path), first + second
    for name in ("label", "name"):
        assert records.column(name).tolist() == [record[name] for record in written]
    assert_statistics(records.statistics("signal"), [record["signal"] for record in written], -1)
    assert_statistics(records.statistics("track"), [record["track"] for record in written], -1)
    images = [record["image"][None] for record in written]
    for axis in range(3):
        assert_statistics(records.balanced("label").statistics("image", axis), images, axis + 1)
    assert datapipe.numpy_batches(tmp_path, batching=1, transforms=[Normalize("image", axis=0)])
    some = records.select([120, 3, 64])
    assert some.column("name").tolist() == ["", "read 0-3", ""]
    assert some.statistics("label").mean == pytest.approx((20 % 7 + 3 + 64 % 7) / 3)
    with pytest.raises(DamageError, match="is missing"):
        some.statistics("image")
    with pytest.raises(DamageError, match="is missing"):
        batches[0]


def test_only_the_records_of_a_part_without_an_extract_are_read(tmp_path):
    values = np.random.default_rng(0).random((50, 40, 3), np.float32)
    datapipe.write({"x": values[:30], "y": np.arange(30)}, tmp_path, quiet=True)
    schema = datapipe.open_records(tmp_path).schema
    write_part(tmp_path, schema, [{"x": values[number], "y": number} for number in range(30, 50)])
    remove_shards(tmp_path, "train-00000-*")
    records = datapipe.open_records(tmp_path)
    assert records.column("y").tolist() == list(range(50))
    assert_statistics(records.statistics("x"), [values], -1)
    assert_statistics(records.select(range(35)).statistics("x"), [values[:35]], -1)


def test_stored_statistics_leave_out_the_padding(tmp_path):
    random = np.random.default_rng(0)
    maps = [random.integers(1, 9, (rows, 30, 2)).astype(np.float32) for rows in (40, 3, 17)]
    source = write_h5(tmp_path / "a.h5", {f"{number}/x": values for number, values in enumerate(maps)})
    datapipe.convert(source, tmp_path / "out", ["x=*/x,pad=40x32x2"], quiet=True)
    remove_shards(tmp_path / "out")
    assert_statistics(datapipe.open_records(tmp_path / "out").statistics("x"), maps, -1)


def test_the_blocks_of_a_job_change_no_bit_of_the_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(extract, "_GROUP_BYTES", (50_000, 50_000))
    source = write_h5(tmp_path / "a.h5", {"y": np.random.default_rng(0).normal(size=(2000, 30))})
    run_job(source, tmp_path / "usual")
    run_job(source, tmp_path / "small", limits=Limits(most_block_bytes=7000))
    assert contents(tmp_path / "small") == contents(tmp_path / "usual")


def test_a_damaged_extract_is_an_error_and_verify_names_it(tmp_path, cli):
    datapipe.write(made_up(90, 0), tmp_path, quiet=True)
    path, records = tmp_path / "train.extract.bin", datapipe.open_records(tmp_path)
    assert cli("verify", tmp_path)[0] == 0
    for at, use in ((0, lambda: records.column("label")), (-1, lambda: records.statistics("track"))):
        flip(path, at)
        with pytest.raises(DamageError, match=r"train\.extract\.bin is altered"):
            use()
        status, text = cli("verify", tmp_path)
        assert (status, f"{path} is altered" in text) == (1, True)
        flip(path, at)
    manifest = read_manifest(str(tmp_path))
    split = manifest.splits["train"]
    label, name, *others = split.extracts[0].sections
    sections = (replace(label, field="name"), replace(name, field="label"), *others)
    forged = replace(split, extracts=(replace(split.extracts[0], sections=sections),))
    (tmp_path / "manifest.json").write_bytes(replace(manifest, splits={"train": forged}).encode())
    with pytest.raises(DamageError, match="does not describe the label"):
        datapipe.open_records(tmp_path).column("label")


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint64", "float16", "float32", "float64"]
)
@pytest.mark.parametrize("shape", [(1,), (3, 7), (5000,)])
def test_sums_agree_with_numpy(dtype, shape):
    random = np.random.default_rng(0)
    values = random.integers(0, 256, (400_000 // np.prod(shape), *shape)).astype(dtype)
    real = random.random(values.shape) < 0.8
    real[:, 0] &= np.arange(len(values)).reshape(-1, *[1] * (len(shape) - 1)) > len(values) // 2
    plain, masked = Sums(shape), Sums(shape)
    for part in (slice(1), slice(1, 1), slice(1, None)):
        plain.add(values[part])
        masked.add(values[part], real[part])
    for sums, counted in ((plain, True), (masked, real)):
        numbers = np.where(counted, values.astype(np.float64), np.nan).reshape(len(values), shape[0], -1)
        moments = sums.moments(-len(shape))
        np.testing.assert_allclose(moments["mean"], np.nanmean(numbers, axis=(0, 2)), atol=1e-9)
        np.testing.assert_allclose(
            moments["squares"] / moments["count"], np.nanvar(numbers, axis=(0, 2)), atol=1e-9
        )
        assert moments["max"].tolist() == np.nanmax(numbers, axis=(0, 2)).tolist()


def test_a_constant_channel_has_no_spread_and_huge_numbers_give_no_warning(tmp_path):
    values = np.full((999, 3), [0.1, 1e308, 1e200]) * [1, 1, -1] ** np.arange(999)[:, None]
    with warnings.catch_warnings(action="error"):
        datapipe.write({"x": values}, tmp_path, quiet=True)
        found = datapipe.open_records(tmp_path).statistics("x")
    assert (found.mean[:2].tolist(), found.std.tolist()) == ([0.1, 1e308], [0, 0, np.inf])
