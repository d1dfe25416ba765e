"""A cache with a budget of bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LruCache(Generic[Value]):
    """Forgets the least recently used values once they exceed the budget, but never the last. It takes no lock."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._size = 0
        self.has_forgotten = False

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def add(self, key: Hashable, value: Value, size: int) -> None:
        """A key that is there keeps its value."""
        if key in self._entries:
            return
        self._entries[key] = value, size
        self._size += size
        while self._size > self._budget and len(self._entries) > 1:
            self._size -= self._entries.popitem(last=False)[1][1]
            self.has_forgotten = True
