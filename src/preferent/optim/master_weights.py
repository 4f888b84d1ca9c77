"""Exact fp32 master weights in one flat buffer, for a model that computes in bf16 or fp32."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from preferent.kernels.adamw import reconstruct_fp32, store_fp32


class MasterWeights:
    """Takes fp32 parameters by name, and makes them views of `flat`, which has `dtype`.

    In bf16, `remainder` has the lower 16 bits of each value.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._parameters = parameters
        offsets = [0, *accumulate(parameter.numel() for parameter in parameters.values())]
        self.slices = {
            name: slice(*bounds) for name, bounds in zip(parameters, pairwise(offsets), strict=True)
        }
        self.flat = torch.empty(offsets[-1], dtype=dtype, device=device)
        self.remainder = None if dtype == torch.float32 else torch.empty_like(self.flat, dtype=torch.int16)
        for name, parameter in parameters.items():
            self.write_fp32(name, parameter.data.flatten())
            parameter.data = self.flat[self.slices[name]].view_as(parameter)

    def write_fp32(self, name: str, values: Tensor) -> None:
        """Set the first `len(values)` values of the flattened parameter. It rounds `values` in place."""
        start = self.slices[name].start
        store_fp32(values, *self._select(slice(start, start + len(values))))

    def get_stored_tensors(self, name: str) -> dict[str, Tensor]:
        """Views of one parameter's storage, by their key prefix in a checkpoint."""
        rounded, remainder = self._select(self.slices[name])
        tensors = {"weight": rounded.view_as(self._parameters[name])}
        return tensors if remainder is None else tensors | {"remainder": remainder}

    def release(self) -> None:
        """Convert the parameters back to fp32, each with its own storage."""
        for name, parameter in self._parameters.items():
            parameter.grad = None
            values = reconstruct_fp32(*self._select(self.slices[name])).view_as(parameter)
            # Without a remainder, `values` is a view of the flat buffer.
            parameter.data = values.clone() if self.remainder is None else values
        del self.flat, self.remainder

    def _select(self, span: slice) -> tuple[Tensor, Tensor | None]:
        return self.flat[span], None if self.remainder is None else self.remainder[span]
