"""The remote blocks that one host holds, in memory that all its workers share.

Each block lies in a slot. Whoever is first to want a block downloads it, and the others wait for that. No reader pins
a slot: it copies its records out, and then looks whether the slot has been given to another block meanwhile. So a
worker that is killed blocks nobody.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import round_up
from datapipe._core.shared_memory import POLL_SECONDS, SharedMemory

_LEAST_HELD_BYTES = 256 << 20  # no block is given up below this, so a small split is downloaded only once
_PAGE_BYTES = 4096
_LONG_AGO = -(1 << 62)
_COUNTS = np.dtype([("reads", np.int64), ("slots", np.int64), ("tickets", np.int64)])
_SLOT = np.dtype(
    [
        ("block", np.int64),
        ("ticket", np.int64),  # new for each download, and 0 while the slot is empty
        ("filler", np.int64),  # the mark of the process that is downloading into it, or 0
        ("wanted_at", np.int64),  # the last read that wanted it
    ]
)
Write = Callable[[int, bytes], None]
"""Takes a place in a block, and the bytes from there on."""


class Room(NamedTuple):
    """A reader needs at most `slots`, and a block keeps its own until `patience` reads in a row have not wanted it."""

    slots: int
    patience: int


class BlockCache:
    """Safe in several threads and processes.

    Args:
        key: is the same in all processes that hold the same blocks.
        sizes: the bytes of each block.
        most_bytes: of all slots, each of which has room for the largest block.

    Attributes:
        data: the bytes of all slots.
    """

    def __init__(self, memory: SharedMemory, key: int, sizes: np.ndarray, most_bytes: int) -> None:
        self._memory = memory
        self._key = key
        self._slot_bytes = round_up(int(sizes.max()), _PAGE_BYTES)
        slots = min(-(-most_bytes // self._slot_bytes), len(sizes))
        ends = np.cumsum([_COUNTS.itemsize, slots * _SLOT.itemsize, len(sizes) * 8]).tolist()
        head = self._head = round_up(ends[-1], _PAGE_BYTES)
        region = memory.region(key, head + slots * self._slot_bytes)
        counts, table, last_slots, _ = np.split(region[:head], ends)
        self._counts = counts.view(_COUNTS)[0]
        self._slots = table.view(_SLOT)
        self._last_slots = last_slots.view(
            np.int64
        )  # where each block is, unless another has taken its place
        self.data = region[head:]

    def want(self, blocks: np.ndarray) -> np.ndarray:
        """Begins a read that wants these blocks now or soon. Gives those that nobody has begun to download."""
        with self._memory.lock:
            self._empty_abandoned_slots()
            self._counts["reads"] += 1
            slots, tickets = self._find(blocks)
            self._slots["wanted_at"][slots[tickets > 0]] = self._counts["reads"]
        return blocks[tickets == 0]

    def fill(self, block: int, room: Room, download: Callable[[Write], None]) -> None:
        """Downloads a block, unless another thread or process has begun to, or there is no room.

        Args:
            download: writes the block's bytes with the function that it is given.
        """
        with self._memory.lock:
            slot = None if self._find(np.array([block]))[1][0] else self._free_slot(room)
            if slot is None:
                return
            self._counts["tickets"] += 1
            self._slots[slot] = block, self._counts["tickets"], self._memory.mark(), self._counts["reads"]
            self._last_slots[block] = slot
        start, is_whole = self._head + slot * self._slot_bytes, False
        try:
            download(lambda at, data: self._memory.write(self._key, start + at, data))
            is_whole = True
        finally:
            with self._memory.lock:
                if not is_whole:
                    self._empty(slot)
                self._slots["filler"][slot] = 0

    def wait(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where in `data` each block begins, and its ticket, once its download has ended. 0 is no ticket."""
        while True:
            with self._memory.lock:
                self._empty_abandoned_slots()
                slots, tickets = self._find(blocks)
                if not self._slots["filler"][slots[tickets > 0]].any():
                    return slots * self._slot_bytes, tickets
            time.sleep(POLL_SECONDS)

    def holds(self, blocks: np.ndarray, tickets: np.ndarray) -> np.ndarray:
        """Whether each block has been in its slot ever since `wait` gave this ticket."""
        with self._memory.lock:
            return (tickets > 0) & (self._find(blocks)[1] == tickets)

    def forget(self, blocks: np.ndarray) -> None:
        with self._memory.lock:
            slots, tickets = self._find(blocks)
            self._empty(slots[tickets > 0])

    def _find(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slots = self._last_slots[blocks]
        return slots, np.where(self._slots["block"][slots] == blocks, self._slots["ticket"][slots], 0)

    def _free_slot(self, room: Room) -> int | None:
        """One that has been used before if it can be, since only those take memory."""
        used = self._slots[: self._counts["slots"]]
        if len(used) * self._slot_bytes >= _LEAST_HELD_BYTES or len(used) == len(self._slots):
            is_idle = (used["filler"] == 0) & (used["wanted_at"] < self._counts["reads"] - room.patience)
            if is_idle.any():
                return int(np.where(is_idle, used["wanted_at"], self._counts["reads"]).argmin())
            if len(used) >= min(room.slots, len(self._slots)):
                return None
        self._counts["slots"] += 1
        return len(used)

    def _empty(self, slots: int | np.ndarray) -> None:
        self._slots["ticket"][slots] = 0
        self._slots["wanted_at"][slots] = _LONG_AGO

    def _empty_abandoned_slots(self) -> None:
        fillers = self._slots["filler"]
        for mark in set(fillers[fillers > 0].tolist()):
            if not self._memory.is_alive(mark):
                self._empty(fillers == mark)
                fillers[fillers == mark] = 0
