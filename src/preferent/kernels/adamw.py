"""One AdamW update of fp32 master weights, which also clips the gradient and clears it.

A bf16 value is the upper half of an fp32 value. So a bf16 weight, rounded to nearest, and a 16-bit remainder
store the master weight exactly, in 4 bytes where two copies would take 6.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from preferent.kernels.fast_path import is_on_triton_device, verify_fast_path

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
# On a CPU, a chunk stays in the cache through all the ops of an update, so memory is traversed once.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**19, 2**24


class AdamWState(NamedTuple):
    """Contiguous vectors of one length. `weight` is fp32 and has no `remainder`, or is bf16."""

    weight: Tensor
    remainder: Tensor | None
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    def select(self, span: slice) -> AdamWState:
        return AdamWState(*(None if tensor is None else tensor[span] for tensor in self))  # type: ignore[arg-type]


class AdamWSettings(NamedTuple):
    step: int  # Counts from 1.
    lr: float
    weight_decay: float
    grad_clip_divisor: float


def get_chunk_size(tensor: Tensor) -> int:
    return _CPU_CHUNK_SIZE if tensor.is_cpu else _ACCELERATOR_CHUNK_SIZE


def reconstruct_fp32(rounded: Tensor, remainder: Tensor | None) -> Tensor:
    """Without a `remainder`, an fp32 tensor is returned itself."""
    values = rounded.float()
    if remainder is not None:
        values.view(torch.int32).add_(remainder)
    return values


def store_fp32(values: Tensor, rounded: Tensor, remainder: Tensor | None) -> None:
    """The inverse of `reconstruct_fp32`. It rounds `values` in place."""
    if remainder is not None:
        bits = values.view(torch.int32)
        remainder.copy_(bits)
        bits.sub_(remainder)
    rounded.copy_(values)


def apply_adamw_update(state: AdamWState, settings: AdamWSettings) -> None:
    weight = state.weight
    if is_on_triton_device(weight) and _verify_kernel(weight.device, weight.dtype, state.grad.dtype):
        _apply_triton_update(state, settings)
    else:
        apply_chunked_update(state, settings)


def apply_chunked_update(state: AdamWState, settings: AdamWSettings) -> None:
    """The reference: torch's fused AdamW on one chunk at a time."""
    chunk_size = get_chunk_size(state.weight)
    grad_scale = state.exp_avg.new_full((), settings.grad_clip_divisor)
    for start in range(0, len(state.weight), chunk_size):
        weight, remainder, grad, exp_avg, exp_avg_sq = state.select(slice(start, start + chunk_size))
        values = reconstruct_fp32(weight, remainder)
        adamw(
            [values],
            [grad.float()],
            [exp_avg],
            [exp_avg_sq],
            [],
            [values.new_full((), settings.step - 1.0)],
            fused=True,
            grad_scale=grad_scale,
            amsgrad=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            eps=EPSILON,
            maximize=False,
        )
        grad.zero_()
        store_fp32(values, weight, remainder)


def _apply_triton_update(state: AdamWState, settings: AdamWSettings) -> None:
    from preferent.kernels.triton_kernels.adamw import launch_adamw

    launch_adamw(
        *state,
        grad_scale=1 / settings.grad_clip_divisor,
        decay=settings.lr * settings.weight_decay,
        step_size=settings.lr / (1 - BETA1**settings.step),
        variance_scale=1 / (1 - BETA2**settings.step),
        constants=(BETA1, BETA2, EPSILON),
    )


@cache
def _verify_kernel(device: torch.device, dtype: torch.dtype, grad_dtype: torch.dtype) -> bool:
    def run_update(apply_update: Callable[[AdamWState, AdamWSettings], None]) -> list[Tensor]:
        values, grad, exp_avg = torch.randn(3, 5008, generator=torch.Generator().manual_seed(0)).to(device)
        remainder = None if dtype == torch.float32 else torch.empty_like(values, dtype=torch.int16)
        weight = torch.empty_like(values, dtype=dtype)
        store_fp32(values.clone(), weight, remainder)
        state = AdamWState(weight, remainder, grad.to(grad_dtype), exp_avg, exp_avg.square() + 0.1)
        apply_update(state, AdamWSettings(step=900, lr=1e-2, weight_decay=0.1, grad_clip_divisor=2.0))
        return [reconstruct_fp32(weight, remainder) - values, state.grad + 1, exp_avg, state.exp_avg_sq]

    run_fast, run_plain = partial(run_update, _apply_triton_update), partial(run_update, apply_chunked_update)
    return verify_fast_path("the AdamW update", run_fast, run_plain, torch.float32)
