"""This process's rank, and the collectives between ranks. With one process each is a no-op."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from preferent.common.out_of_memory import is_out_of_memory
from preferent.common.signals import CallInterrupted
from preferent.errors import ConfigError, UserError

_LAUNCHER_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# torch.distributed has no value for "no timeout".
_CONTROL_GROUP_TIMEOUT = timedelta(days=365)


class DistributedContext:
    """Joins the process group of torchrun or accelerate, if there is one. `device` is this rank's.

    Its collectives run on the host, in a gloo group that has no timeout. Only gradients and parameters use
    the default group.
    """

    _is_sharing_out_of_memory: ClassVar[bool] = False

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.world_size, self.rank, self.local_rank = 1, 0, 0
        has_accelerator = torch.cuda.is_available() or torch.backends.mps.is_available()
        # Importing accelerate takes as long as a small control run, so a single CPU process skips it.
        if has_accelerator or any(name in os.environ for name in _LAUNCHER_VARIABLES):
            from accelerate import PartialState

            # Without `cpu`, accelerate would run each CPU rank independently.
            state = PartialState(cpu=not has_accelerator)
            self.device, self.world_size = state.device, state.num_processes
            self.rank, self.local_rank = state.process_index, state.local_process_index
        self.is_main = self.rank == 0
        self.is_local_main = self.local_rank == 0
        self._control_group = None
        if self.world_size > 1:
            self._control_group = get_host_group(torch.distributed.group.WORLD, "control")

    def leave_group(self) -> None:
        """Make this context act as a single process on this rank's device, for work that no rank shares."""
        self.world_size, self.rank, self.local_rank, self._control_group = 1, 0, 0, None
        self.is_main = self.is_local_main = True

    def require_single_process(self, command: str) -> None:
        if self.world_size > 1:
            raise ConfigError(f"{command} runs in one process. Start it without torchrun.")

    def shard_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's items, assigned round-robin."""
        return items[self.rank :: self.world_size]

    def all_gather_objects(self, items: list[Any]) -> list[Any]:
        """Concatenate the `items` of all ranks, in rank order."""
        if self.world_size == 1:
            return items
        self.check_other_ranks()
        items_by_rank: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(items_by_rank, items, self._control_group)
        return [item for rank_items in items_by_rank for item in rank_items]

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return rank 0's `value` on every rank."""
        return self.all_gather_objects([value] if self.is_main else [])[0]

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum a small `tensor` over the ranks, in place."""
        if self.world_size > 1:
            self.check_other_ranks()
            host_tensor = tensor.cpu()
            torch.distributed.all_reduce(host_tensor, group=self._control_group)
            tensor.copy_(host_tensor)
        return tensor

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum of `value` over the ranks."""
        if self.world_size == 1:
            return value
        maximum, has_failed = self._exchange_status(value, has_failed=False)
        if has_failed:
            DistributedContext._is_sharing_out_of_memory = False
            raise torch.OutOfMemoryError("Another rank ran out of memory.")
        return maximum

    def all_reduce_min(self, value: int) -> int:
        return -self.all_reduce_max(-value)

    def barrier(self) -> None:
        self.all_reduce_max(0)

    @contextmanager
    def serialize_local_ranks(self) -> Iterator[None]:
        """Run the block on one rank per node at a time, for work that takes much of the node's memory."""
        local_world_size = self.all_reduce_max(self.local_rank) + 1
        for _ in range(self.local_rank):
            self.barrier()
        yield
        for _ in range(self.local_rank, local_world_size):
            self.barrier()

    @contextmanager
    def broadcast_errors(self) -> Iterator[None]:
        """Raise any rank's UserError or CallInterrupted on all. The block must contain no collective."""
        local_errors: list[tuple[type, tuple[Any, ...]]] = []
        try:
            yield
        except (UserError, CallInterrupted) as error:
            if self.world_size == 1:
                raise
            if isinstance(error, CallInterrupted):
                local_errors.append((CallInterrupted, (error.signal, str(error))))
            else:
                public_type = next(
                    cls for cls in type(error).__mro__ if cls.__module__ == UserError.__module__
                )
                local_errors.append((public_type, (str(error),)))
        if errors := self.all_gather_objects(local_errors):
            error_type, arguments = errors[0]
            raise error_type(*arguments)

    @contextmanager
    def share_out_of_memory(self, on_error: Callable[[], None]) -> Iterator[None]:
        """Raise any rank's out-of-memory error on all, even if the block contains collectives.

        In the block, each collective begins with an exchange of status. The rank that fails joins the next
        exchange in place of the collective, so the ranks stay aligned. `on_error` runs before it does.
        """
        DistributedContext._is_sharing_out_of_memory = self.world_size > 1
        try:
            yield
            self.check_other_ranks()
        except Exception as error:
            if is_out_of_memory(error):
                on_error()
                if self._is_sharing_out_of_memory:
                    self._exchange_status(0, has_failed=True)
            raise
        finally:
            DistributedContext._is_sharing_out_of_memory = False

    def check_other_ranks(self) -> None:
        """The exchange of status in `share_out_of_memory`. Outside that block it does nothing."""
        if self._is_sharing_out_of_memory:
            self.barrier()

    def _exchange_status(self, value: int, has_failed: bool) -> list[int]:
        """Return the maximum of each argument over the ranks."""
        maxima = torch.tensor([value, has_failed], dtype=torch.int64, device="cpu")
        torch.distributed.all_reduce(maxima, torch.distributed.ReduceOp.MAX, self._control_group)
        return maxima.tolist()


@cache
def get_host_group(world: Any, purpose: str) -> Any:
    """A gloo group for waits of unbounded length, created once for each default group `world` and `purpose`.

    A process that dies closes its sockets, so the others still fail at once.
    """
    return torch.distributed.new_group(backend="gloo", timeout=_CONTROL_GROUP_TIMEOUT)
