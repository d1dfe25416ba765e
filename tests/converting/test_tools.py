"""The small tools on which jobs rely: typed JSON, threads and notices."""

import threading
from dataclasses import dataclass, field

import pytest

from datapipe._core import typed_json
from datapipe._core.notices import notify, reporting, say
from datapipe._core.threads import parallel_map


@dataclass(frozen=True)
class Inner:
    pair: tuple[str, int]
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outer:
    by_draw: dict[int, Inner | None]
    by_key: dict[bytes, list[float]]
    cache: object = field(default=None, metadata=typed_json.NOT_STORED)


def test_json_gives_back_the_annotated_types_without_what_is_not_stored():
    kept = {2**64 - 1: Inner(("a", 1), ("b",)), 0: None}, {b"\xff\0": [0.5]}
    assert typed_json.decode(Outer, typed_json.encode(Outer(*kept, cache=object()))) == Outer(*kept)


@pytest.mark.parametrize("plain", [{"pair": "ab"}, {"pair": ["a"]}, {"pair": ["a", 1], "more": 1}, {}])
def test_json_of_another_form_is_refused(plain):
    with pytest.raises((ValueError, TypeError)):
        typed_json.from_plain(Inner, plain)


def test_a_parallel_map_raises_the_earliest_error_once_nothing_runs():
    later_failed, ended = threading.Event(), []

    def work(number):
        if number == 1:
            later_failed.set()
            raise ValueError("later")
        assert later_failed.wait(30)
        if number == 0:
            raise ValueError("earliest")
        threading.Event().wait(0.05)
        ended.append(number)

    with pytest.raises(ValueError, match="earliest"):
        parallel_map(work, range(1000), 3)
    then = list(ended)
    threading.Event().wait(0.1)
    assert ended == then
    assert len(ended) < 900
    assert parallel_map(str, range(5), 3) == list("01234")


def test_conversions_in_two_threads_keep_their_own_notices():
    both_listen = threading.Barrier(2, timeout=30)

    def converse(name):
        shown = []
        with reporting(shown.append) as notices:
            both_listen.wait()
            say("working")
            notify(name)
            both_listen.wait()
        return shown, notices

    assert parallel_map(converse, "ab", 2) == [(["working", "a"], ["a"]), (["working", "b"], ["b"])]
