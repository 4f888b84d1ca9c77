"""`activation(gate) * up`: SwiGLU, and GEGLU with the tanh approximation (Shazeer 2020)."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.fast_path import is_on_triton_device, verify_differentiable_op

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_BACKWARD_OPS: dict[str, Callable[..., Tensor]] = {
    "silu": torch.ops.aten.silu_backward.grad_input,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
}


def compute_reference_gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def compute_gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`gate` and `up` are (..., size), and may be column slices. With gradients, this is the reference."""
    if torch.is_grad_enabled():
        return compute_reference_gated_activation(gate, up, activation)
    if is_on_triton_device(gate) and gate.shape == up.shape and gate.numel():
        size = gate.shape[-1]
        if _verify_forward(gate.device, gate.dtype, size, activation):
            return _activate_in_triton(gate.reshape(-1, size), up.reshape(-1, size), activation).view(
                gate.shape
            )
    return ACTIVATIONS[activation](gate).mul_(up)


def backpropagate_in_place(gate_up: Tensor, grad_output: Tensor, activation: str) -> Tensor:
    """Overwrite `gate_up` (num_rows, 2 * size) with its gradient, and return the recomputed output.

    The output may reuse the memory of `grad_output` (num_rows, size). Both inputs must be contiguous.
    """
    uses_triton = is_on_triton_device(gate_up) and _verify_backward(
        gate_up.device, gate_up.dtype, grad_output.shape[1], activation
    )
    return (_backpropagate_in_triton if uses_triton else _backpropagate_in_torch)(
        gate_up, grad_output, activation
    )


def _backpropagate_in_torch(gate_up: Tensor, grad_output: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    activated = ACTIVATIONS[activation](gate)
    output = activated * up
    _BACKWARD_OPS[activation](up.mul_(grad_output), gate, grad_input=gate)
    torch.mul(activated, grad_output, out=up)
    return output


def _activate_in_triton(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    from preferent.kernels.triton_kernels import gated_activation

    return gated_activation.activate(gate, up, activation)


def _backpropagate_in_triton(gate_up: Tensor, grad_output: Tensor, activation: str) -> Tensor:
    from preferent.kernels.triton_kernels import gated_activation

    return gated_activation.backpropagate(gate_up, grad_output, activation)


@cache
def _verify_forward(device: torch.device, dtype: torch.dtype, size: int, activation: str) -> bool:
    fast_op, plain_op = (
        partial(op, activation=activation) for op in (_activate_in_triton, compute_reference_gated_activation)
    )
    return verify_differentiable_op(
        "the gated activation", fast_op, plain_op, [(2, size)] * 2, device, dtype, with_gradients=False
    )


@cache
def _verify_backward(device: torch.device, dtype: torch.dtype, size: int, activation: str) -> bool:
    def run_op(op: Callable[..., Tensor], gate_up: Tensor, grad_output: Tensor) -> list[Tensor]:
        return [op(gate_up, grad_output, activation), gate_up]

    fast_op, plain_op = (partial(run_op, op) for op in (_backpropagate_in_triton, _backpropagate_in_torch))
    shapes = [(2, 2 * size), (2, size)]
    return verify_differentiable_op(
        "the gated activation's gradient", fast_op, plain_op, shapes, device, dtype, with_gradients=False
    )
