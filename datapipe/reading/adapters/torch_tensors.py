"""Between a batch of NumPy arrays and one of PyTorch's tensors, without copying."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# PyTorch sends each tensor through a shared file of its own. Up to this size, the pipe is quicker.
_LARGEST_PIPED_BYTES = 64 << 10


def as_tensors(batch: Any) -> Any:
    """The batch with a tensor for each array of numbers."""
    return _map_leaves(_as_tensor, batch)


def for_sending(batch: Any) -> Any:
    """The batch with its small tensors as arrays again, to go from a worker to the main process."""
    return _map_leaves(_small_as_array, batch)


def pinned(batch: Any) -> Any:
    """The batch with its tensors in page-locked memory."""
    return _map_leaves(lambda value: value.pin_memory() if isinstance(value, torch.Tensor) else value, batch)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_map_leaves(function, item) for item in value)
    return function(value)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # A transform may have left a reversed or read-only view, which PyTorch cannot take.
        return torch.from_numpy(np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    return value


def _small_as_array(value: Any) -> Any:
    is_small = isinstance(value, torch.Tensor) and value.nbytes <= _LARGEST_PIPED_BYTES
    return value.numpy(force=True) if is_small and value.dtype != torch.bfloat16 else value
