"""A program written against a release keeps working, and gets the same bytes and batches.

`e78d667.json` was written by that release, through `record.py`. It is never written again.
"""

import json
from pathlib import Path

import pytest

import datapipe
from tests.released import cases, surface
from tests.released.sources import write_sources

RELEASED = json.loads(Path(__file__).with_name("e78d667.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    write_sources(folder)
    return folder


@pytest.fixture(scope="module")
def converted(folder):
    """Gives the folder, once it holds the named dataset."""

    def convert(name):
        if not (folder / name).exists():
            cases.convert(name, folder)
        return folder

    return convert


@pytest.mark.parametrize("name", RELEASED["files"])
def test_a_conversion_writes_the_released_bytes(converted, name):
    assert cases.file_hashes(name, converted(name)) == RELEASED["files"][name]


def test_fitting_gives_the_released_buckets(converted):
    assert cases.fitted_buckets(converted("signals")) == RELEASED["fitted"]


@pytest.mark.parametrize("name", RELEASED["planned"])
def test_numpy_batches_gives_the_released_batches(converted, name):
    folder = converted(cases.READINGS[name][0])
    assert cases.batches_hash(datapipe.numpy_batches, name, folder) == RELEASED["planned"][name]


@pytest.mark.parametrize("name", cases.LOADED)
def test_load_gives_the_released_batches(tf, converted, name):
    folder = converted(cases.READINGS[name][0])
    assert cases.batches_hash(datapipe.load, name, folder) == RELEASED["planned"][name]


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED["streamed"])
def test_stream_gives_the_released_batches(tf, converted, name):
    folder = converted(cases.READINGS[name][0])
    assert cases.batches_hash(datapipe.stream, name, folder) == RELEASED["streamed"][name]


def accepts_every_call(now, released):
    """Old parameters keep their names, places and defaults, and new ones have defaults."""

    def name_of(word):
        return word.partition("=")[0]

    positional = released[: released.index("*")] if "*" in released else released
    positional = [name_of(word) for word in positional if not word.startswith("*")]
    in_place = [name_of(word) for word in now[: len(positional)]] == positional
    kept = all(word in now or word in map(name_of, now) for word in released if word != "*")
    optional = all("=" in word or word.startswith("*") for word in now if word not in released)
    return in_place and kept and optional


def test_every_released_name_takes_the_released_calls(tf, converted):
    now = surface.python_names(converted("reads") / "reads")
    assert not RELEASED["names"].keys() - now.keys()
    for name, released in RELEASED["names"].items():
        if released is not None:
            words = released.split(" | ") if released else []
            assert accepts_every_call(now[name], words), f"{name}: {now[name]} was {words}"


def test_every_released_flag_exists():
    now = surface.flags()
    for command, released in RELEASED["flags"].items():
        assert set(released.split()) <= set(now[command]), command
