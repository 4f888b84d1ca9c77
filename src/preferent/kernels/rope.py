"""Rotary position embeddings (Su et al. 2021), which pair dimension `i` with `i + rotary_dim / 2`."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.fast_path import is_on_triton_device, verify_differentiable_op


def compute_reference_rope(tensors: Sequence[Tensor], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    outputs = []
    for tensor in tensors:
        rotated, unrotated = tensor[..., : cos.shape[-1]], tensor[..., cos.shape[-1] :]
        first, second = rotated.chunk(2, -1)
        rotated = rotated * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        outputs.append(torch.cat([rotated, unrotated], -1))
    return tuple(outputs)


def compute_rope(tensors: Sequence[Tensor], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Rotate one or two `tensors` (batch_size, num_heads, num_tokens, head_dim). `num_heads` may differ.

    `cos` and `sin` are (batch_size or 1, num_tokens, rotary_dim), and get no gradient. Dimensions after the
    first `rotary_dim` are unchanged.
    """
    if torch.is_grad_enabled():
        return RopeFunction.apply(cos, sin, *tensors)
    return _rotate(tensors, cos, sin, is_transposed=False)


class RopeFunction(torch.autograd.Function):
    """The rotation is linear, so its backward pass is its transpose."""

    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotate(tensors, cos, sin, is_transposed=False)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, *_rotate(grad_outputs, cos, sin, is_transposed=True)


def _rotate(tensors: Sequence[Tensor], cos: Tensor, sin: Tensor, is_transposed: bool) -> tuple[Tensor, ...]:
    query = tensors[0]
    if is_on_triton_device(query):
        head_counts = tuple(tensor.shape[1] for tensor in tensors)
        if _verify_kernel(
            query.device, query.dtype, head_counts, query.shape[3], cos.shape[2], is_transposed
        ):
            return _rotate_in_triton(is_transposed, cos, sin, *tensors)
    return _rotate_in_torch(is_transposed, cos, sin, *tensors)


def _rotate_in_torch(is_transposed: bool, cos: Tensor, sin: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    rotary_dim, head_dim = cos.shape[2], tensors[0].shape[3]
    sizes = [rotary_dim // 2, rotary_dim // 2, head_dim - rotary_dim]
    cos = (cos if rotary_dim == head_dim else F.pad(cos, (0, sizes[2]), value=1)).unsqueeze(1)
    sign = -1 if is_transposed else 1
    first_sin, second_sin = sin.unsqueeze(1).chunk(2, 3)[::sign]
    outputs = tuple(tensor * cos for tensor in tensors)
    for tensor, output in zip(tensors, outputs, strict=True):
        first, second, _ = tensor.split_with_sizes(sizes, 3)
        first_output, second_output, _ = output.split_with_sizes(sizes, 3)
        first_output.addcmul_(second, first_sin, value=-sign)
        second_output.addcmul_(first, second_sin, value=sign)
    return outputs


def _rotate_in_triton(is_transposed: bool, cos: Tensor, sin: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    from preferent.kernels.triton_kernels import rope

    return rope.rotate(tensors, cos, sin, is_transposed)


@cache
def _verify_kernel(
    device: torch.device,
    dtype: torch.dtype,
    head_counts: tuple[int, ...],
    head_dim: int,
    rotary_dim: int,
    is_transposed: bool,
) -> bool:
    shapes = [*[(2, 4, rotary_dim)] * 2, *((2, head_count, 4, head_dim) for head_count in head_counts)]
    fast_op, plain_op = (partial(op, is_transposed) for op in (_rotate_in_triton, _rotate_in_torch))
    return verify_differentiable_op("RoPE", fast_op, plain_op, shapes, device, dtype, with_gradients=False)
