"""Describes stock linear, 4-bit and peft LoRA layers as the `Projection`s that the fused ops take.

Nothing is cached between calls, since the optimizer, FSDP and decoding replace parameters and `forward`s.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from preferent.kernels.linear import compute_linear
from preferent.kernels.projection import Adapter, Projection, compute_projections

# Classes are identified by name, since peft and bitsandbytes are optional or slow to import.
_LORA_CLASSES = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}
_4BIT_CLASS = ("bitsandbytes.nn.modules", "Linear4bit")
# On fewer rows, the 4-bit matmul of bitsandbytes is faster than dequantizing the weight.
_MIN_DEQUANTIZED_ROWS = 64


def is_lora_layer(layer: nn.Module) -> bool:
    return (type(layer).__module__, type(layer).__name__) in _LORA_CLASSES


def get_weight(layer: Any) -> Tensor:
    """Return (out_features, in_features). GPT-2's `Conv1D` stores the transpose."""
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def run_linear(layer: Any, inputs: Tensor) -> Tensor:
    return compute_linear(inputs, get_weight(layer), layer.bias)


def run_lora_layer(forward: Callable[..., Tensor], *args: Any, layer: Any, **kwargs: Any) -> Tensor:
    """Replaces peft's `forward`, which has separate kernels to cast, scale and add."""
    if len(args) == 1 and not kwargs and (projections := get_projections([layer], args[0])):
        return compute_projections(args[0], projections)[0]
    return forward(*args, **kwargs)


class SharedInputLayers:
    """Layers that their parent calls in order on one input. The first call computes the outputs of all."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers
        self._inputs: Tensor | None = None
        self._pending_outputs: dict[int, Tensor] = {}

    def run_parent(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An output that is still pending, as after an out-of-memory error, would retain the whole graph."""
        try:
            return forward(*args, **kwargs)
        finally:
            self._inputs, self._pending_outputs = None, {}

    def run_layer(self, forward: Callable[[Tensor], Tensor], inputs: Tensor, index: int) -> Tensor:
        if index == 0:
            self._inputs, self._pending_outputs = inputs, {}
            if projections := get_projections(self._layers, inputs):
                *outputs, last_output = compute_projections(inputs, projections)
                # Attention saves the values, and as a view they would also retain the unrotated queries.
                outputs.append(last_output.contiguous() if last_output.requires_grad else last_output)
                self._pending_outputs = dict(enumerate(outputs))
        output = self._pending_outputs.pop(index, None) if inputs is self._inputs else None
        return forward(inputs) if output is None else output


def get_projections(layers: Sequence[nn.Module], inputs: Tensor) -> list[Projection] | None:
    """Return None if a layer must be called: it has hooks, another `forward`, or an unsupported setting."""
    if not inputs.numel() or torch.is_autocast_enabled("cuda" if inputs.is_cuda else "cpu"):
        return None
    projections = []
    for layer in layers:
        if (projection := _get_projection(layer, inputs)) is None:
            return None
        projections.append(projection)
    return projections


def _get_projection(layer: Any, inputs: Tensor) -> Projection | None:
    if not _is_unmodified(layer):
        return None
    if type(layer) is nn.Linear:
        weight = layer.weight
        is_plain = type(weight) is nn.Parameter and weight.dtype == inputs.dtype
        return Projection(weight, weight.shape[0], layer.bias) if is_plain else None
    if is_lora_layer(layer):
        base, adapter = _get_projection(layer.base_layer, inputs), _get_adapter(layer, inputs.dtype)
        return base and adapter and Projection(base.weight, base.out_features, base.bias, adapter)
    if (type(layer).__module__, type(layer).__name__) == _4BIT_CLASS:
        return _get_4bit_projection(layer, inputs)
    return None


def _is_unmodified(layer: nn.Module) -> bool:
    """Return whether `layer` has no hooks, and no `forward` but its own or one from this module."""
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
        return False
    forward = vars(layer).get("forward")
    return forward is None or getattr(getattr(forward, "func", None), "__module__", None) == __name__


def _get_adapter(layer: Any, dtype: torch.dtype) -> Adapter | None:
    """Only one active, unmerged adapter of plain LoRA is supported. DoRA, for one, is a variant."""
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or layer.merged or layer.lora_variant or layer.training:
        return None
    (name,) = names
    if name not in layer.scaling or (up_layer := layer.lora_B[name]).bias is not None:
        return None
    down, up = layer.lora_A[name].weight, up_layer.weight
    if down.dtype != dtype:  # peft loads an adapter in fp32.
        down, up = down.to(dtype), up.to(dtype)
    return Adapter(down, up, layer.scaling[name])


def _get_4bit_projection(layer: Any, inputs: Tensor) -> Projection | None:
    quant_state, bias = getattr(layer.weight, "quant_state", None), layer.bias
    has_enough_rows = inputs.numel() >= _MIN_DEQUANTIZED_ROWS * layer.in_features
    if quant_state is None or layer.compute_dtype != inputs.dtype or not has_enough_rows:
        return None
    dequantize = partial(_dequantize_weight, layer.weight.data, quant_state, inputs.dtype)
    return Projection(dequantize, layer.out_features, None if bias is None else bias.to(inputs.dtype))


def _dequantize_weight(packed_weight: Tensor, quant_state: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    quant_state = copy(quant_state)
    quant_state.dtype = dtype  # The checkpoint's dtype would round the weight twice.
    return dequantize_4bit(packed_weight.view(-1, 1), quant_state)
