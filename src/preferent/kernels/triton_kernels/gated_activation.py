"""`activation(gate) * up` and its gradients, in one pass each."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from preferent.common.arithmetic import ceil_div

_BLOCK_SIZE = 1024


@triton.jit
def _compute_sigmoid_and_slope(gate, ACTIVATION: tl.constexpr):
    """Both activations are `gate * sigmoid(f(gate))`. Return the sigmoid and the derivative of `f`."""
    if ACTIVATION == "silu":
        sigmoid = tl.sigmoid(gate)
        slope = 1.0
    else:
        # GELU's tanh approximation has f(x) = sqrt(8 / pi) * (x + 0.044715 * x ** 3).
        sigmoid = tl.sigmoid(1.5957691216 * gate * (1 + 0.044715 * gate * gate))
        slope = 1.5957691216 * (1 + 3 * 0.044715 * gate * gate)
    return sigmoid, slope


@triton.jit
def _activate_kernel(
    gates,
    ups,
    output,
    gate_stride,
    up_stride,
    SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < SIZE
    gate = tl.load(gates + row * gate_stride + columns, mask).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, mask).to(tl.float32)
    sigmoid, _ = _compute_sigmoid_and_slope(gate, ACTIVATION)
    tl.store(output + row * SIZE + columns, gate * sigmoid * up, mask)


@triton.jit
def _backpropagate_kernel(
    gate_up, grad_output, SIZE: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < SIZE
    gate_pointers = gate_up + row * (2 * SIZE) + columns
    grad_pointers = grad_output + row * SIZE + columns
    gate = tl.load(gate_pointers, mask).to(tl.float32)
    up = tl.load(gate_pointers + SIZE, mask).to(tl.float32)
    grad = tl.load(grad_pointers, mask).to(tl.float32)
    sigmoid, slope = _compute_sigmoid_and_slope(gate, ACTIVATION)
    tl.store(gate_pointers, grad * up * sigmoid * (1 + gate * (1 - sigmoid) * slope), mask)
    tl.store(gate_pointers + SIZE, grad * gate * sigmoid, mask)
    tl.store(grad_pointers, gate * sigmoid * up, mask)


def activate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if gate.stride(1) != 1 or up.stride(1) != 1:
        gate, up = gate.contiguous(), up.contiguous()
    row_count, size = gate.shape
    output = gate.new_empty(row_count, size)
    grid = (row_count, ceil_div(size, _BLOCK_SIZE))
    _activate_kernel[grid](gate, up, output, gate.stride(0), up.stride(0), size, activation, _BLOCK_SIZE)
    return output


def backpropagate(gate_up: Tensor, grad_output: Tensor, activation: str) -> Tensor:
    row_count, size = grad_output.shape
    grid = (row_count, ceil_div(size, _BLOCK_SIZE))
    _backpropagate_kernel[grid](gate_up, grad_output, size, activation, _BLOCK_SIZE)
    # A second backward pass must raise an error, and not read the gradients as activations.
    torch.autograd.graph.increment_version(gate_up)
    return grad_output
