"""Copies from the host that do not wait for the device.

`torch.tensor(values, device="cuda")` and `tensor.to("cuda")` block until all queued kernels have finished.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Triton compiles a kernel again for pointers that are not aligned to 16 bytes.
_ALIGNMENT = 4


def copy_to_device(
    values: Tensor | np.ndarray | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Enqueue a copy of the host data `values`. On a CPU, the result may share memory with `values`."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        # The allocator reuses a pinned buffer only after its copy has finished. MPS has no such guarantee.
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type in ("cuda", "meta"))


def copy_indices_to_device(
    arrays: Sequence[np.ndarray], device: torch.device, dtype: type = np.int64
) -> Sequence[Tensor]:
    """Copy one-dimensional integer `arrays` in a single transfer. The results are views of one buffer."""
    starts = [0, *accumulate(len(array) + -len(array) % _ALIGNMENT for array in arrays)]
    spans = [slice(start, start + len(array)) for start, array in zip(starts, arrays, strict=False)]
    host_buffer: np.ndarray = np.zeros(starts[-1], dtype)
    for span, array in zip(spans, arrays, strict=True):
        host_buffer[span] = array
    buffer = copy_to_device(host_buffer, device)
    return [buffer[span] for span in spans]
