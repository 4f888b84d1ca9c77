"""AdamW in one pass over memory: each value of the state is read once and written once."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from preferent.common.arithmetic import ceil_div

_BLOCK_SIZE = 2048


@triton.jit
def _update_kernel(
    weight_ptr,
    remainder_ptr,
    grad_ptr,
    exp_avg_ptr,
    exp_avg_sq_ptr,
    size,
    grad_scale,
    decay,
    step_size,
    variance_scale,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    HAS_REMAINDER: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < size
    weight = tl.load(weight_ptr + offsets, mask)
    if HAS_REMAINDER:  # The weight is the upper 16 bits, and the remainder is signed.
        bits = (weight.to(tl.int32) << 16) + tl.load(remainder_ptr + offsets, mask).to(tl.int32)
        values = bits.to(tl.float32, bitcast=True)
    else:
        values = weight
    stored_grad = tl.load(grad_ptr + offsets, mask)
    grad = stored_grad.to(tl.float32) * grad_scale
    exp_avg = tl.load(exp_avg_ptr + offsets, mask)
    exp_avg += (1 - BETA1) * (grad - exp_avg)
    exp_avg_sq = BETA2 * tl.load(exp_avg_sq_ptr + offsets, mask) + (1 - BETA2) * grad * grad
    values -= decay * values + step_size * exp_avg / (tl.sqrt(exp_avg_sq * variance_scale) + EPSILON)

    tl.store(exp_avg_ptr + offsets, exp_avg, mask)
    tl.store(exp_avg_sq_ptr + offsets, exp_avg_sq, mask)
    tl.store(grad_ptr + offsets, tl.zeros((BLOCK_SIZE,), tl.float32).to(stored_grad.dtype), mask)
    if HAS_REMAINDER:
        bits = values.to(tl.int32, bitcast=True)
        remainder = bits.to(tl.int16)
        tl.store(remainder_ptr + offsets, remainder, mask)
        tl.store(weight_ptr + offsets, ((bits - remainder.to(tl.int32)) >> 16).to(tl.int16), mask)
    else:
        tl.store(weight_ptr + offsets, values, mask)


def launch_adamw(
    weight: Tensor,
    remainder: Tensor | None,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    grad_scale: float,
    decay: float,
    step_size: float,
    variance_scale: float,
    constants: tuple[float, float, float],
) -> None:
    """The tensors are contiguous vectors of one length. `constants` are beta1, beta2 and epsilon."""
    _update_kernel[(ceil_div(len(weight), _BLOCK_SIZE),)](
        weight if remainder is None else weight.view(torch.int16),
        weight if remainder is None else remainder,
        grad,
        exp_avg,
        exp_avg_sq,
        len(weight),
        float(grad_scale),
        float(decay),
        float(step_size),
        float(variance_scale),
        *constants,
        HAS_REMAINDER=remainder is not None,
        BLOCK_SIZE=_BLOCK_SIZE,
        num_warps=8,
    )
