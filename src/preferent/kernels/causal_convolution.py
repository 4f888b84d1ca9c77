"""A causal depthwise convolution along the paths of a prefix tree, and its single decoding step.

`inputs` and outputs are (num_tokens, num_channels), `weight` is (num_channels, kernel_size) and `bias` is
(num_channels,). A state is a sequence's last inputs, (kernel_size - 1, num_channels).
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.fast_path import is_on_triton_device, verify_fast_path
from preferent.kernels.tree_layout import ConvolutionIndices, TreeLayout


def compute_tree_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, layout: TreeLayout, initial_states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final states. `initial_states` are the roots', or None for zeros."""
    channel_count, history_length = weight.shape[0], weight.shape[1] - 1
    indices = layout.get_convolution_indices(history_length)
    if initial_states is None:
        initial_states = inputs.new_zeros(len(layout.root_indices), history_length, channel_count)
    histories = initial_states.flatten(0, 1).to(inputs.dtype)
    return TreeConvolutionFunction.apply(inputs, weight, bias, histories, indices)


class TreeConvolutionFunction(torch.autograd.Function):
    """Convolves the tokens as one sequence, and overwrites the few outputs at the start of each branch."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        histories: Tensor,
        indices: ConvolutionIndices,
    ) -> tuple[Tensor, Tensor]:
        table = torch.cat([histories, inputs.index_select(0, indices.table_tokens)])
        boundary_outputs = (table[indices.window_rows].float() * weight.T.contiguous()).sum(1)
        if bias is not None:
            boundary_outputs += bias
        outputs = _convolve_sequence(inputs, weight, bias)[: len(inputs)]
        outputs.index_copy_(0, indices.boundary_tokens, boundary_outputs.to(outputs.dtype))
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight, table)
        ctx.indices = indices
        final_states = table[indices.final_rows]
        ctx.mark_non_differentiable(final_states)
        return outputs, final_states

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight, table), indices = ctx.saved_tensors, ctx.indices
        history_length = weight.shape[1] - 1
        grad_boundary = grad_output.index_select(0, indices.boundary_tokens)[:, None]
        grad_interior = grad_output.clone(memory_format=torch.contiguous_format)
        grad_interior.index_fill_(0, indices.boundary_tokens, 0)

        grad_inputs = _convolve_sequence(grad_interior, weight.flip(1), None)[history_length:]
        grad_windows = grad_boundary * weight.T.contiguous()
        grad_table = torch.zeros_like(table).index_put_((indices.window_rows,), grad_windows, accumulate=True)
        grad_inputs.index_add_(0, indices.table_tokens, grad_table[len(table) - len(indices.table_tokens) :])
        grad_weight = None
        if inputs is not None:
            columns = (grad_boundary * table[indices.window_rows]).sum(0)
            for shift in range(min(history_length + 1, len(inputs))):
                columns[-1 - shift] += (grad_interior[shift:] * inputs[: len(inputs) - shift]).sum(0)
            grad_weight = columns.T
        return grad_inputs, grad_weight, grad_output.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _convolve_sequence(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return (num_tokens + kernel_size - 1, num_channels), for a sequence with zeros on both sides."""
    channel_count, padding = weight.shape[0], weight.shape[1] - 1
    if inputs.is_cpu:
        # As an image of height 1, the sequence is in the channels-last layout, which oneDNN needs no copy of.
        image = inputs.contiguous()[None, None].permute(0, 3, 1, 2)
        outputs = F.conv2d(image, weight[:, None, None], bias, padding=(0, padding), groups=channel_count)
    else:
        outputs = F.conv1d(inputs.T[None], weight[:, None], bias, padding=padding, groups=channel_count)
    return outputs[0].flatten(1).T.contiguous()


def step_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, rows: Tensor
) -> Tensor:
    """Return the output of one token for each of `rows` (num_tokens,), and update those fp32 `states`."""
    if is_on_triton_device(inputs) and _verify_triton_step(
        tuple(weight.shape), bias is not None, inputs.device, inputs.dtype
    ):
        return _step_with_triton(inputs, weight, bias, states, rows)
    return step_reference_convolution(inputs, weight, bias, states, rows)


def step_reference_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, rows: Tensor
) -> Tensor:
    windows = torch.cat([states.index_select(0, rows), inputs[:, None]], 1)
    states.index_copy_(0, rows, windows[:, 1:])
    outputs = windows.mul_(weight.T.contiguous()).sum(1)
    return (outputs if bias is None else outputs.add_(bias)).to(inputs.dtype)


def _step_with_triton(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, rows: Tensor
) -> Tensor:
    from preferent.kernels.triton_kernels import recurrent_steps

    return recurrent_steps.step_convolution(inputs, weight, bias, states, rows)


@cache
def _verify_triton_step(
    weight_shape: tuple[int, int], has_bias: bool, device: torch.device, dtype: torch.dtype
) -> bool:
    channel_count, kernel_size = weight_shape
    generator = torch.Generator().manual_seed(0)
    shapes = (1, channel_count), weight_shape, (channel_count,), (2, kernel_size - 1, channel_count)
    inputs, weight, bias, states = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    arguments = inputs.to(dtype), weight.to(dtype), bias.to(dtype) if has_bias else None
    rows, expected_states = torch.ones(1, dtype=torch.long, device=device), states.clone()
    return verify_fast_path(
        "the convolution step",
        lambda: (_step_with_triton(*arguments, states, rows), states),
        lambda: (step_reference_convolution(*arguments, expected_states, rows), expected_states),
        dtype,
    )
