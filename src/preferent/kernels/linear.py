"""Linear layers. On a CPU they use oneDNN, which torch exposes only through private ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
# torch's BLAS leaves AVX-512 unused on some CPUs. With AVX2 only, it is faster than oneDNN,
# except for the forward pass of a layer with at least `_MIN_WIDE_FEATURES` outputs.
_IS_ONEDNN_FASTER = _HAS_ONEDNN and "AVX512" in torch.backends.cpu.get_cpu_capability()
_MIN_WIDE_FEATURES = 3072
_MIN_ONEDNN_MULTIPLICATIONS = 2**22


def compute_reference_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs = inputs @ weight.T
    return outputs if bias is None else outputs + bias


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Map `inputs` (..., in_features) through `weight` (out_features, in_features), like `F.linear`."""
    if _prefers_onednn(inputs, weight):
        return OneDNNLinearFunction.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor, is_initialized: bool, scale: float = 1) -> Tensor:
    """Add `scale * left @ right` to the matrix `total` in place, or overwrite it if not `is_initialized`."""
    if left.is_cpu and _prefers_onednn(left, right.T):
        product = run_onednn_linear(left, right.T, None)
        return total.add_(product, alpha=scale) if is_initialized else torch.mul(product, scale, out=total)
    return total.addmm_(left, right, beta=int(is_initialized), alpha=scale)


def _prefers_onednn(inputs: Tensor, weight: Tensor) -> bool:
    if not (inputs.is_cpu and _HAS_ONEDNN and inputs.dtype == torch.float32):
        return False
    is_wide = len(weight) >= _MIN_WIDE_FEATURES and weight.is_contiguous()
    return (_IS_ONEDNN_FASTER or is_wide) and inputs.numel() * len(weight) > _MIN_ONEDNN_MULTIPLICATIONS


class OneDNNLinearFunction(torch.autograd.Function):
    """In fp32, oneDNN is up to twice as fast as the BLAS that torch would select."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return run_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        grad_rows = grad_output.reshape(-1, len(weight))
        return (
            compute_linear(grad_output, weight.T) if needs_input_grad else None,
            compute_linear(grad_rows.T, inputs.reshape(len(grad_rows), -1).T) if needs_weight_grad else None,
            grad_rows.sum(0) if needs_bias_grad else None,
        )


def supports_prepacking(is_fp32: bool) -> bool:
    """Return whether this CPU can multiply by prepacked weights in fp32, or else in bf16."""
    return _HAS_ONEDNN and (is_fp32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
