"""The gated feed-forward block `down(activation(gate(x)) * up(x))`, as one op.

Of its four wide activations, only the outputs of `gate` and `up` are saved. The backward pass recomputes the
product, and overwrites the saved outputs with their gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from preferent.kernels.gated_activation import (
    backpropagate_in_place,
    compute_gated_activation,
    compute_reference_gated_activation,
)
from preferent.kernels.projection import Projection, ProjectionGroup, compute_reference_projections


def compute_reference_gated_mlp(
    inputs: Tensor, gate_up: Sequence[Projection], down: Projection, activation: str
) -> Tensor:
    gate, up = torch.cat(compute_reference_projections(inputs, gate_up), -1).chunk(2, -1)
    return compute_reference_projections(compute_reference_gated_activation(gate, up, activation), [down])[0]


def compute_gated_mlp(
    inputs: Tensor, gate_up: Sequence[Projection], down: Projection, activation: str
) -> Tensor:
    """Map `inputs` (..., hidden_size). `gate_up` is two projections, or one of twice the size."""
    first, second = ProjectionGroup(gate_up), ProjectionGroup([down])
    if torch.is_grad_enabled():
        parameters = first.list_trainable_parameters() + second.list_trainable_parameters()
        return GatedMLPFunction.apply(inputs, first, second, activation, *parameters)
    hidden = _activate(first.project(inputs.reshape(-1, inputs.shape[-1]))[0], activation)
    return second.project(hidden)[0].view(*inputs.shape[:-1], -1)


class GatedMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, first: ProjectionGroup, second: ProjectionGroup, activation: str, *_: Tensor
    ) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        gate_up, first_bottlenecks = first.project(rows)
        output, second_bottlenecks = second.project(_activate(gate_up, activation))
        ctx.save_for_backward(rows, gate_up, first_bottlenecks, second_bottlenecks)
        ctx.settings = first, second, activation, inputs.shape
        # Autograd would forbid in-place updates of an output that it knows to be a view.
        return output.view(*inputs.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate_up, first_bottlenecks, second_bottlenecks = ctx.saved_tensors
        first, second, activation, input_shape = ctx.settings
        grad_output = grad_output.reshape(-1, grad_output.shape[-1])
        grad_bottlenecks = second.compute_grad_bottlenecks(grad_output)
        hidden = backpropagate_in_place(
            gate_up, second.compute_grad_input(grad_output, grad_bottlenecks), activation
        )
        second_grads = second.compute_parameter_grads(
            hidden, second_bottlenecks, grad_output, grad_bottlenecks
        )
        del hidden

        grad_gate_up, grad_input = gate_up, None
        grad_bottlenecks = first.compute_grad_bottlenecks(grad_gate_up)
        if ctx.needs_input_grad[0]:
            grad_input = first.compute_grad_input(grad_gate_up, grad_bottlenecks).view(input_shape)
        first_grads = first.compute_parameter_grads(inputs, first_bottlenecks, grad_gate_up, grad_bottlenecks)
        return grad_input, None, None, None, *first_grads, *second_grads


def _activate(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return compute_gated_activation(gate, up, activation)
