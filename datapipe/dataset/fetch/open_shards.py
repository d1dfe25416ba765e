"""The open shards of this process, within its limit on open files."""

import mmap
import os
import resource
import weakref
from collections import OrderedDict

import numpy as np

from datapipe._core.threads import ForkSafeLock

_MOST_OPEN = 4096
_mapping = ForkSafeLock()


class Handle:
    """An open file of `size` bytes that closes once no thread holds it."""

    def __init__(self, path: str, size: int) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self._size = size
        self._mapped: np.ndarray | None = None
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def address(self) -> int:
        """Where the file is mapped, for `gather` alone. Raises OSError or ValueError if it cannot be mapped."""
        with _mapping:
            if self._mapped is None:
                mapped = mmap.mmap(self.descriptor, self._size, prot=mmap.PROT_READ)
                mapped.madvise(mmap.MADV_RANDOM)
                self._mapped = np.frombuffer(mapped, np.uint8)
        return self._mapped.ctypes.data


class OpenShards:
    """With their maps, which hold a descriptor too, they take at most half of the limit."""

    def __init__(self) -> None:
        self._handles: OrderedDict[tuple[object, int], Handle] = OrderedDict()
        self._lock = ForkSafeLock()
        self.limit = _MOST_OPEN
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if allowed != resource.RLIM_INFINITY:
            self.limit = min(max(allowed // 4, 8), _MOST_OPEN)

    def get(self, owner: object, shard: int) -> Handle | None:
        return self._handles.get((owner, shard))

    def add(self, owner: object, shard: int, handle: Handle) -> None:
        with self._lock:
            self._handles[owner, shard] = handle
            if len(self._handles) > self.limit:
                self._handles.popitem(last=False)

    def release(self, owner: object) -> None:
        with self._lock:
            for key in list(self._handles):
                if key[0] is owner:
                    self._handles.pop(key, None)


open_shards = OpenShards()
