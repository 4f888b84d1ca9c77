"""Root mean square layer normalization (Zhang and Sennrich 2019)."""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.fast_path import is_on_triton_device, verify_differentiable_op

# torch's CUDA kernel has less launch overhead than Triton's, but gives each row a whole thread block.
_MIN_NATIVE_SIZE = 512


def compute_reference_rms_norm(inputs: Tensor, weight: Tensor, eps: float, weight_offset: int = 0) -> Tensor:
    fp32_inputs = inputs.float()
    inverse_rms = (fp32_inputs.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (fp32_inputs * inverse_rms * (weight.float() + weight_offset)).to(inputs.dtype)


def compute_rms_norm(inputs: Tensor, weight: Tensor, eps: float, weight_offset: int = 0) -> Tensor:
    """Normalize `inputs` (..., size), and scale by `weight + weight_offset` (size,). Preserves the dtype."""
    size, dtype = inputs.shape[-1], inputs.dtype
    if not inputs.is_cpu and not weight_offset and weight.dtype == dtype and size >= _MIN_NATIVE_SIZE:
        return torch.rms_norm(inputs, (size,), weight, eps)
    if is_on_triton_device(inputs) and _verify_kernels(
        inputs.device, dtype, size, weight_offset, torch.is_grad_enabled()
    ):
        return _normalize_in_triton(inputs, weight, eps, weight_offset)
    if weight_offset:
        weight = weight.float() + weight_offset
    if not inputs.is_cpu:
        return F.rms_norm(inputs.to(weight.dtype), weight.shape, weight, eps).to(inputs.dtype)
    if torch.is_grad_enabled():
        return RMSNormFunction.apply(inputs, weight, eps)
    return _normalize(inputs, weight, eps)[0]


def _normalize_in_triton(inputs: Tensor, weight: Tensor, eps: float, weight_offset: int) -> Tensor:
    from preferent.kernels.triton_kernels import rms_norm

    return rms_norm.RMSNormFunction.apply(inputs.contiguous(), weight, eps, weight_offset)


@cache
def _verify_kernels(
    device: torch.device, dtype: torch.dtype, size: int, weight_offset: int, with_gradients: bool
) -> bool:
    fast_op, reference_op = (
        partial(op, eps=1e-6, weight_offset=weight_offset)
        for op in (_normalize_in_triton, compute_reference_rms_norm)
    )
    shapes = [(5, size), (size,)]
    return verify_differentiable_op("RMS norm", fast_op, reference_op, shapes, device, dtype, with_gradients)


class RMSNormFunction(torch.autograd.Function):
    """Saves only its input for the backward pass. The composite op saves three times as much."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, inverse_rms = _normalize(inputs, weight, eps)
        ctx.save_for_backward(inputs, weight, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, inverse_rms = ctx.saved_tensors
        mean, output_mask = torch.zeros_like(inverse_rms), [True, ctx.needs_input_grad[1], False]
        # This is layer norm's fused gradient at a mean of zero, without that gradient's term for the mean.
        grad_input, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, inputs, weight.shape, mean, inverse_rms, weight.float(), None, output_mask
        )
        weighted_sum = (grad_output * weight.to(grad_output.dtype)).sum(-1, keepdim=True)
        mean_term = weighted_sum * inverse_rms / len(weight)
        return grad_input.add_(mean_term.to(grad_input.dtype)), grad_weight, None


def _normalize(inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the output, and the reciprocal root mean square (..., 1) in fp32."""
    fp32_inputs = inputs.float()
    norm = torch.linalg.vector_norm(fp32_inputs, dim=-1, keepdim=True)
    inverse_rms = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / inputs.shape[-1]).rsqrt_()
    return (fp32_inputs * inverse_rms).mul_(weight).to(inputs.dtype), inverse_rms
