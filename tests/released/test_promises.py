"""A program that follows a release's manual keeps working: its names, parameters and flags are all still there.

`06e2148.json` was written by that release, through `record.py`. It is never written again.
"""

import json
from pathlib import Path

from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("06e2148.json").read_text())


def accepts_every_call(now, released):
    """Old parameters keep their names and places, and stay optional. New ones have defaults."""

    def name_of(word):
        return word.partition("=")[0]

    positional = released[: released.index("*")] if "*" in released else released
    positional = [name_of(word) for word in positional if not word.startswith("*")]
    in_place = [name_of(word) for word in now[: len(positional)]] == positional
    kept = {name_of(word) for word in released if word != "*"} <= {name_of(word) for word in now}
    optional = all("=" in word or word.startswith("*") for word in now if word not in released)
    return in_place and kept and optional


def test_every_released_name_takes_the_released_calls(tf, tmp_path):
    now = surface.python_names(tmp_path)
    assert not RELEASED["names"].keys() - now.keys()
    for name, released in RELEASED["names"].items():
        if released is not None:
            words = released.split(" | ") if released else []
            assert accepts_every_call(now[name], words), f"{name}: {now[name]} was {words}"


def test_every_released_flag_exists():
    now = surface.flags()
    for command, released in RELEASED["flags"].items():
        assert set(released.split()) <= set(now[command]), command
