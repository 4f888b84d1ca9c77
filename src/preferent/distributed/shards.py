"""The rows of a tensor that FSDP gives to one rank."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from preferent.common.arithmetic import ceil_div
from preferent.distributed.context import DistributedContext


def is_shard(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def get_local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def get_local_rows(tensor: Tensor) -> slice:
    """Return the rows of the whole tensor that `get_local_shard` has."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    return _compute_rank_rows(len(tensor), tensor.device_mesh.get_local_rank(), tensor.device_mesh.size())


def copy_rank_rows(tensor: Tensor, distributed: DistributedContext) -> Tensor:
    """Return this rank's rows of a whole tensor, on its device."""
    rows = _compute_rank_rows(len(tensor), distributed.rank, distributed.world_size)
    return tensor.detach()[rows].to(distributed.device, copy=True, memory_format=torch.contiguous_format)


def _compute_rank_rows(row_count: int, rank: int, world_size: int) -> slice:
    """As with `torch.chunk`, the last ranks may have fewer rows, or none."""
    rows_per_rank = ceil_div(row_count, world_size)
    return slice(min(rank * rows_per_rank, row_count), min((rank + 1) * rows_per_rank, row_count))
