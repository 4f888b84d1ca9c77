"""RMS norm with a weight offset, on several rows per program."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from preferent.common.arithmetic import ceil_div
from preferent.kernels.triton_kernels import round_up_to_power_of_2

_ELEMENTS_PER_BLOCK = 2048
# Each program of the backward pass writes one partial sum of the weight's gradient.
_MAX_BACKWARD_PROGRAMS = 1024


@triton.jit(do_not_specialize=["row_count"])
def _normalize_kernel(
    inputs,
    weight,
    output,
    row_count,
    eps,
    WEIGHT_OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    mask = (rows < row_count) & (columns < SIZE)
    scale = tl.load(weight + columns, columns < SIZE, 0.0).to(tl.float32) + WEIGHT_OFFSET
    values = tl.load(inputs + rows * SIZE + columns, mask, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    tl.store(output + rows * SIZE + columns, values * inverse_rms * scale, mask)


@triton.jit(do_not_specialize=["row_count"])
def _backpropagate_kernel(
    inputs,
    weight,
    grad_output,
    grad_input,
    partial_grad_weights,
    row_count,
    eps,
    WEIGHT_OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    scale = tl.load(weight + columns, columns < SIZE, 0.0).to(tl.float32) + WEIGHT_OFFSET
    grad_weight = tl.zeros((BLOCK_ROWS, PADDED_SIZE), tl.float32)
    for start in range(tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS):
        rows = (start + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        mask = (rows < row_count) & (columns < SIZE)
        values = tl.load(inputs + rows * SIZE + columns, mask, 0.0).to(tl.float32)
        grad = tl.load(grad_output + rows * SIZE + columns, mask, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
        normalized = tl.where(mask, values * inverse_rms, 0.0)
        projection = tl.sum(grad * scale * normalized, 1)[:, None] / SIZE
        grad_values = (grad * scale - normalized * projection) * inverse_rms
        tl.store(grad_input + rows * SIZE + columns, grad_values, mask)
        grad_weight += grad * normalized
    partial_pointers = partial_grad_weights + tl.program_id(0) * SIZE + columns
    tl.store(partial_pointers, tl.sum(grad_weight, 0)[None, :], columns < SIZE)


class RMSNormFunction(torch.autograd.Function):
    """`inputs` must be contiguous. It is the only activation saved for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float, weight_offset: int) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.eps, ctx.weight_offset = eps, weight_offset
        output = torch.empty_like(inputs)
        row_count, block_count, constants = _plan_launch(inputs)
        _normalize_kernel[(block_count,)](inputs, weight, output, row_count, eps, weight_offset, **constants)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        row_count, block_count, constants = _plan_launch(inputs)
        program_count = min(block_count, _MAX_BACKWARD_PROGRAMS)
        grad_input = torch.empty_like(inputs)
        partial_grad_weights = inputs.new_empty(program_count, len(weight), dtype=torch.float32)
        tensors = inputs, weight, grad_output.contiguous(), grad_input, partial_grad_weights
        _backpropagate_kernel[(program_count,)](*tensors, row_count, ctx.eps, ctx.weight_offset, **constants)
        return grad_input, partial_grad_weights.sum(0) if ctx.needs_input_grad[1] else None, None, None


def _plan_launch(inputs: Tensor) -> tuple[int, int, dict[str, int]]:
    """Return the number of rows, the number of blocks, and the kernels' compile-time arguments."""
    size = inputs.shape[-1]
    row_count, padded_size = inputs.numel() // size, round_up_to_power_of_2(size)
    block_rows = max(1, _ELEMENTS_PER_BLOCK // padded_size)
    warp_count = min(16, block_rows * padded_size // 512)
    constants = {"SIZE": size, "PADDED_SIZE": padded_size, "BLOCK_ROWS": block_rows, "num_warps": warp_count}
    return row_count, ceil_div(row_count, block_rows), constants
