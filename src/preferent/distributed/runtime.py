"""What a command runs on: a process group, a device, and at most one sharded model."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from preferent.distributed.allocator import configure_allocator
from preferent.distributed.context import DistributedContext
from preferent.distributed.device import DeviceConfig

if TYPE_CHECKING:
    from preferent.distributed.fsdp import FSDPModel


class Runtime:
    """`fsdp_model` is the model that is currently sharded across the ranks, if any."""

    def __init__(self, precision: str = "auto") -> None:
        self.distributed = DistributedContext()
        self.device_config = DeviceConfig.resolve(self.distributed.device, precision)
        self.fsdp_model: FSDPModel | None = None
        if self.device_config.is_cpu:
            configure_allocator()

    def join_pending_passes(self) -> None:
        """Call after passes whose number may differ between ranks, before the next collective."""
        if self.fsdp_model:
            self.fsdp_model.join_pending_passes()


def is_sharded(model: Any) -> bool:
    return hasattr(model, "fsdp_model")


def gather_parameters(model: Any) -> AbstractContextManager[bool]:
    """Keep a sharded model's parameters gathered in the block, which yields whether they are all local."""
    return model.fsdp_model.gather_parameters() if is_sharded(model) else nullcontext(True)
