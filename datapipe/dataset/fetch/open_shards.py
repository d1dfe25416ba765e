"""The open shards of this process, within its limit on open files."""

import mmap
import os
import resource
import threading
from collections import OrderedDict
from functools import cached_property

import numpy as np


class Handle:
    """An open file of `size` bytes that closes once no thread holds it."""

    descriptor = -1

    def __init__(self, path: str, size: int) -> None:
        self.descriptor, self._size = os.open(path, os.O_RDONLY), size

    @cached_property
    def mapped(self) -> np.ndarray:
        """For `gather` alone, which says why. Raises OSError or ValueError if the file cannot be mapped."""
        mapped = mmap.mmap(self.descriptor, self._size, prot=mmap.PROT_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(mapped, np.uint8)

    def __del__(self, close: object = os.close) -> None:
        if self.descriptor >= 0 and callable(close):
            close(self.descriptor)


class OpenShards:
    """With their maps, which hold a descriptor too, they take at most half of the limit."""

    def __init__(self) -> None:
        self._handles: OrderedDict[tuple[object, int], Handle] = OrderedDict()
        self._lock = threading.RLock()
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = 4096 if soft == resource.RLIM_INFINITY else min(max(soft // 4, 8), 4096)

    def get(self, owner: object, shard: int) -> Handle | None:
        return self._handles.get((owner, shard))

    def add(self, owner: object, shard: int, handle: Handle) -> None:
        with self._lock:
            self._handles[owner, shard] = handle
            if len(self._handles) > self.limit:
                self._handles.popitem(last=False)

    def release(self, owner: object) -> None:
        with self._lock:
            for key in [key for key in list(self._handles) if key[0] is owner]:
                self._handles.pop(key, None)


open_shards = OpenShards()
