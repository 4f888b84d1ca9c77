"""The device and the compute dtype of this process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from preferent.distributed.allocator import release_host_memory
from preferent.distributed.memory import get_capacity_bytes


@dataclass(frozen=True)
class DeviceConfig:
    """`precision` is "fp32" or "bf16". `is_precision_automatic` means that the user did not choose it."""

    device: torch.device
    precision: str
    is_precision_automatic: bool = False

    @classmethod
    def resolve(cls, device: torch.device, precision: str = "auto") -> Self:
        if precision != "auto":
            return cls(device, precision)
        return cls(device, "bf16" if _supports_bf16(device) else "fp32", is_precision_automatic=True)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def select_evaluation_dtype(self, count_parameters: Callable[[], int]) -> torch.dtype:
        """Prefer fp32, since bf16 rounding can change a held-out margin more than a short run does."""
        if not self.is_precision_automatic:
            return self.dtype
        if self.device.type != "cuda":
            return torch.float32
        return torch.float32 if 4 * count_parameters() < get_capacity_bytes(self.device) / 2 else self.dtype

    def release_memory(self) -> None:
        release_host_memory(use_huge_pages=self.is_cpu)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _supports_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
