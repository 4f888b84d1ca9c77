"""The reference model of online training, stored as a copy of the trainable parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from preferent.distributed.runtime import Runtime


class ReferenceWeights:
    """A snapshot of the trainable parameters of `model`. Under LoRA, that is only the adapter.

    Policy and reference run through the same modules, so their KL is exactly 0 before the first update.
    """

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        self._runtime = runtime
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if runtime.fsdp_model:
            values = [parameter.detach().clone() for parameter in parameters]
        else:
            values = _clone_with_layout(parameters)
        self._inactive_values = dict(zip(parameters, values, strict=True))

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Give the model the snapshot's values during the block. Every rank must enter it."""
        self._runtime.join_pending_passes()
        self._swap_values()
        try:
            yield
            self._runtime.join_pending_passes()  # A collective may raise, so none is in `finally`.
        finally:
            self._swap_values()

    @torch.no_grad()
    def _swap_values(self) -> None:
        for parameter, value in self._inactive_values.items():
            if self._runtime.fsdp_model:  # FSDP reads each shard from the storage that it allocated.
                self._inactive_values[parameter] = parameter.detach().clone()
                parameter.copy_(value)
            else:  # The policy's storage must not change, since a thread may be writing it to a checkpoint.
                parameter.data, self._inactive_values[parameter] = value, parameter.data


def _clone_with_layout(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Keep the offsets in a shared storage: adjacent weights run as one product, which affects rounding."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    copies = {address: storage.clone() for address, storage in storages.items()}
    return [
        tensor.new_empty(0).set_(
            copies[tensor.untyped_storage().data_ptr()],
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )
        for tensor in tensors
    ]
