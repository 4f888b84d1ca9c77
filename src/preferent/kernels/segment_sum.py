"""Sums of consecutive segments, in a number of kernel launches that is independent of the segment count."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.host_transfer import copy_to_device


def compute_reference_segment_sums(values: Tensor, lengths: Sequence[int]) -> Tensor:
    return torch.stack([segment.sum() for segment in values.split(list(lengths))])


def compute_segment_sums(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Map `values` (sum(lengths),) to (len(lengths),). Unlike `index_add`, this is deterministic on CUDA."""
    is_filled = np.arange(max(lengths)) < np.array(lengths)[:, None]
    indices = copy_to_device(np.flatnonzero(is_filled), values.device)
    return values.new_zeros(is_filled.size).index_copy(0, indices, values).view(is_filled.shape).sum(1)
