"""The linear layers of a decoding step. Layers that share an input run as one matmul, LoRA included.

On a CPU, each group's weights are copied into oneDNN's layout for the length of a session. On an accelerator
there is no memory for a copy: frozen weights move into the fused matrix, and trained ones are fused if the
optimizer stores them consecutively.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from preferent.common.arithmetic import ceil_div
from preferent.kernels.linear import run_onednn_linear, supports_prepacking
from preferent.kernels.projection import view_concatenated
from preferent.text.modeling.layer_projections import get_weight, is_lora_layer

_FUSABLE_LAYER_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_MAX_PREPACKED_BYTES = 2**32
_PREPACK_BATCH_SIZE = 16
# Tensor cores need aligned row strides.
_RANK_ALIGNMENT = 16

# By address. A second decoder on the same model reuses these, since it would otherwise double their memory.
_moved_weights: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class LinearLayer(NamedTuple):
    """`module` is `base`, or its LoRA wrapper with the active adapter `adapter_name`."""

    module: Any
    base: Any
    adapter_name: str | None

    @property
    def weight(self) -> Tensor:
        return get_weight(self.base)

    @property
    def rank(self) -> int:
        return self.module.r[self.adapter_name] if self.adapter_name else 0

    def compute_adapter_factors(self) -> tuple[Tensor, Tensor]:
        """Return the scaled B (out_features, rank) and A (rank, in_features), in the dtype of `weight`."""
        module, name = self.module, self.adapter_name
        lora_b, lora_a = module.lora_B[name].weight * module.scaling[name], module.lora_A[name].weight
        return lora_b.to(self.weight.dtype), lora_a.to(self.weight.dtype)


class FusedProjection:
    """Computes `layers` together. `weight` holds their base weights, and then rows for LoRA's A matrices.

    So an adapter costs one more matmul, by a block-diagonal B. Merging it instead would lose most of a small
    update to rounding in bf16.
    """

    def __init__(self, layers: Sequence[LinearLayer], weight: Tensor) -> None:
        self._layers, self._weight = layers, weight
        self._run_linear: Callable[..., Tensor] = F.linear
        self._output_slices = _build_slices([len(layer.weight) for layer in layers])
        self._rank_slices = _build_slices([layer.rank for layer in layers])
        self._output_size, rank = self._output_slices[-1].stop, _count_adapter_rows(layers)
        has_bias = any(layer.base.bias is not None for layer in layers)
        self._bias = weight.new_zeros(len(weight)) if has_bias else None
        self._lora_b = weight.new_zeros(self._output_size, rank) if rank else None
        self._cached_inputs: Tensor | None = None
        self._pending_outputs: dict[int, Tensor] = {}
        self.load_parameters()

    def get_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        return {
            layer.module: partial(self._compute_output, index) for index, layer in enumerate(self._layers)
        }

    def load_parameters(self) -> None:
        """Copy the current biases and adapter weights."""
        slices = zip(self._layers, self._output_slices, self._rank_slices, strict=True)
        for layer, output_slice, rank_slice in slices:
            if self._bias is not None and layer.base.bias is not None:
                self._bias[output_slice] = layer.base.bias
            if self._lora_b is not None and layer.rank:
                lora_b, lora_a = layer.compute_adapter_factors()
                self._lora_b[output_slice, rank_slice] = lora_b
                self._weight[self._output_size :][rank_slice] = lora_a

    def prepack_weight(self) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _PREPACK_BATCH_SIZE)
        self._run_linear = run_onednn_linear

    def _compute_output(self, index: int, inputs: Tensor) -> Tensor:
        """Return one layer's output. The other layers' outputs for `inputs` are kept until requested."""
        if inputs is not self._cached_inputs or index not in self._pending_outputs:
            outputs = self._run_linear(inputs, self._weight, self._bias)
            if self._lora_b is not None:
                rows = outputs.view(-1, outputs.shape[-1])
                rows[:, : self._output_size].addmm_(rows[:, self._output_size :], self._lora_b.T)
            elif len(self._layers) == 1:
                return outputs
            self._pending_outputs = dict(enumerate(outputs[..., span] for span in self._output_slices))
        output = self._pending_outputs.pop(index)
        self._cached_inputs = inputs if self._pending_outputs else None
        return output


@torch.inference_mode(False)
@torch.no_grad()
def prepack_projections(model: Any) -> list[FusedProjection]:
    """Return prepacked copies for a CPU, up to a memory limit. They do not follow weight updates."""
    projections, remaining_bytes = [], _MAX_PREPACKED_BYTES
    for layers in _group_linear_layers(model):
        is_fp32 = layers[0].weight.dtype == torch.float32
        remaining_bytes -= sum(layer.weight.nbytes for layer in layers)
        if remaining_bytes >= 0 and supports_prepacking(is_fp32):
            projection = (
                _merge_layers(layers) if is_fp32 else FusedProjection(layers, _concatenate_weights(layers))
            )
            projection.prepack_weight()
            projections.append(projection)
    return projections


@torch.inference_mode(False)
@torch.no_grad()
def fuse_projections_in_place(model: Any) -> list[FusedProjection]:
    """Return groups that share their storage with the model. Call `load_parameters` after each update."""
    projections, embeddings = [], model.get_input_embeddings().weight
    for layers in _group_linear_layers(model):
        weights, has_adapter = [layer.weight for layer in layers], any(layer.rank for layer in layers)
        if len(layers) == 1 and not has_adapter:
            continue
        fused_weight = None if has_adapter else view_concatenated(weights)
        if fused_weight is None and all(
            type(weight) is nn.Parameter and not weight.requires_grad and weight is not embeddings
            for weight in weights
        ):
            fused_weight = _move_weights_together(layers)
        if fused_weight is not None:
            projections.append(FusedProjection(layers, fused_weight))
    return projections


def _merge_layers(layers: Sequence[LinearLayer]) -> FusedProjection:
    """In fp32, a copy can include the adapters at no loss."""
    weights = [
        layer.weight.addmm(*layer.compute_adapter_factors()) if layer.rank else layer.weight
        for layer in layers
    ]
    merged_weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
    return FusedProjection([layer._replace(adapter_name=None) for layer in layers], merged_weight)


def _move_weights_together(layers: Sequence[LinearLayer]) -> Tensor:
    """Make the base weights views of one matrix, and return it. Their own storage is freed."""
    weights = [layer.weight for layer in layers]
    sizes = [*map(len, weights), _count_adapter_rows(layers)]
    fused_weight = _moved_weights.get(weights[0].data_ptr())
    if fused_weight is None or len(fused_weight) != sum(sizes) or view_concatenated(weights) is None:
        fused_weight = _concatenate_weights(layers)
        for weight, rows in zip(weights, fused_weight.split(sizes), strict=False):
            weight.data = rows
        _moved_weights[fused_weight.data_ptr()] = fused_weight
    return fused_weight


def _concatenate_weights(layers: Sequence[LinearLayer]) -> Tensor:
    """The rows for the adapters are left zero."""
    weights = [layer.weight for layer in layers]
    return torch.cat([*weights, weights[0].new_zeros(_count_adapter_rows(layers), weights[0].shape[1])])


def _count_adapter_rows(layers: Sequence[LinearLayer]) -> int:
    return ceil_div(sum(layer.rank for layer in layers), _RANK_ALIGNMENT) * _RANK_ALIGNMENT


def _group_linear_layers(model: Any) -> Iterator[list[LinearLayer]]:
    # A multimodal model's towers take no part in a decoding step.
    parents: list[nn.Module] = [nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])]
    for parent in parents:
        layers = {}
        for name, child in parent.named_children():
            if layer := _describe_linear_layer(child):
                layers[name] = layer
            elif not hasattr(child, "base_layer"):  # Other adapter types may not call their base layer.
                parents.append(child)
        for names in _FUSABLE_LAYER_NAMES:
            present_names = [name for name in names if name in layers]
            weights = [layers[name].weight for name in present_names]
            if len({(weight.shape[1], weight.dtype) for weight in weights}) == 1:
                yield [layers.pop(name) for name in present_names]
        yield from ([layer] for layer in layers.values())


def _describe_linear_layer(module: Any) -> LinearLayer | None:
    """Return None unless `module` is an unquantized linear layer, with at most one plain LoRA adapter."""
    base = getattr(module, "base_layer", module)
    if type(base) not in (nn.Linear, Conv1D):
        return None
    if base is module:
        return LinearLayer(module, base, None)
    if not is_lora_layer(module) or module.lora_variant or module.merged or module.disable_adapters:
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    if len(names) != 1 or module.lora_B[names[0]].bias is not None:
        return None
    return LinearLayer(module, base, names[0])


def _build_slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
