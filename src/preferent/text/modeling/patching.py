"""The only module that replaces a module's `forward`. Module classes and parameters stay the model's own.

| patch               | purpose                                                                    |
|---------------------|----------------------------------------------------------------------------|
| `patch_layers`      | fused norms, feed-forward blocks, projections, RoPE, LoRA and token rows   |
| `LastBlockPatch`    | the last feed-forward block skips tokens whose output is not needed        |
| `wrap_forward`      | a permanent wrapper, as for length-dependent RoPE and recurrent layers     |
| `override_forwards` | a temporary replacement, as for a checkpointed pass or a decoding step     |
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from preferent.text.modeling.fused_forwards import (
    build_attention_forward,
    build_mlp_forward,
    build_norm_forward,
)
from preferent.text.modeling.layer_projections import (
    SharedInputLayers,
    is_lora_layer,
    run_linear,
    run_lora_layer,
)


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], **options: Any) -> None:
    """Make `module` call `wrapper(previous_forward, *args, **options, **kwargs)`."""
    module.forward = partial(wrapper, module.forward, **options)


@contextmanager
def override_forwards(forward_by_module: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replace the `forward` of each module for the duration of the block."""
    # `setattr` is slow for each decoding step, and would leave an unpatched module with its own `forward`.
    previous_forwards = {module: vars(module).get("forward") for module in forward_by_module}
    try:
        for module, forward in forward_by_module.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous_forward in previous_forwards.items():
            if previous_forward is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = previous_forward


def patch_layers(model: Any, on_cpu: bool) -> None:
    """Replace layers' computations with faster equivalents. `on_cpu` adds those that only help on a CPU."""
    model.get_input_embeddings().sparse = on_cpu
    # Children come first, since a parent may wrap their patches.
    for module in reversed(list(model.modules())):
        if "forward" not in vars(module):
            _patch_layer(module, on_cpu)


def _patch_layer(module: Any, on_cpu: bool) -> None:
    class_name = type(module).__name__
    if type(module) in (nn.Linear, Conv1D):
        if on_cpu:
            module.forward = partial(run_linear, module)
    elif is_lora_layer(module):
        wrap_forward(module, run_lora_layer, layer=module)
    elif type(module) is NewGELUActivation:
        module.forward = partial(F.gelu, approximate="tanh")
    elif class_name == "TrainableTokensLayer":
        _patch_trainable_tokens(module)
    elif class_name == "Linear4bit":
        # After one pass without gradients, its packed CPU layout would break the backward pass.
        module.support_avx512bf16_for_cpu = False
    elif class_name.endswith(("RMSNorm", "RMSNormGated", "T5LayerNorm")):
        if forward := build_norm_forward(module):
            module.forward = forward
    elif class_name.endswith("Attention"):
        _patch_attention(module)
    elif forward := build_mlp_forward(module):
        module.forward = forward


def _patch_attention(attention: Any) -> None:
    if (forward := build_attention_forward(attention)) is None:
        return
    attention.forward = forward
    layers: list[Any] = [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj")]
    # Remote code might view the outputs in a shape that a slice of a wider matrix does not have.
    if all(layers) and type(attention).__module__.startswith("transformers."):
        shared_input_layers = SharedInputLayers(layers)
        wrap_forward(attention, shared_input_layers.run_parent)
        for index, layer in enumerate(layers):
            wrap_forward(layer, shared_input_layers.run_layer, index=index)


class LastBlockPatch:
    """Runs the last layer's feed-forward block on `token_indices` only, since no token attends to its output.

    `token_indices` is (num_outputs,), or None for all tokens.
    """

    def __init__(self, backbone: Any) -> None:
        self.token_indices: Tensor | None = None
        layers = getattr(getattr(backbone, "language_model", backbone), "layers", None)
        block: Any = getattr(layers[-1], "mlp", None) if layers else None
        if hasattr(block, "down_proj"):
            wrap_forward(block, self._run_block)

    @contextmanager
    def select_tokens(self, token_indices: Tensor | None) -> Iterator[None]:
        previous_indices, self.token_indices = self.token_indices, token_indices
        try:
            yield
        finally:
            self.token_indices = previous_indices

    def _run_block(self, forward: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
        if self.token_indices is None:
            return forward(hidden_states)
        outputs = forward(hidden_states.index_select(1, self.token_indices))
        return torch.zeros_like(hidden_states).index_copy(1, self.token_indices, outputs)


def _patch_trainable_tokens(layer: Any) -> None:
    """peft copies the whole embedding matrix in each call, to replace a few of its rows."""
    (adapter_name,) = layer.active_adapters
    weight = layer.base_layer.weight
    token_ids = torch.tensor(layer.token_indices[adapter_name], dtype=torch.long, device=weight.device)
    row_indices = token_ids.new_full((len(weight),), -1)
    row_indices[token_ids] = torch.arange(len(token_ids), device=weight.device)
    layer.register_buffer("token_ids", token_ids, persistent=False)
    layer.register_buffer("row_indices", row_indices, persistent=False)
    is_input_layer = isinstance(layer.base_layer, nn.Embedding)
    forward = _embed_trainable_tokens if is_input_layer else _project_trainable_tokens
    layer.forward = partial(forward, layer, adapter_name)


def _embed_trainable_tokens(layer: Any, adapter_name: str, input_ids: Tensor) -> Tensor:
    frozen_embeddings = layer.base_layer(input_ids)
    dtype, row_indices = frozen_embeddings.dtype, layer.row_indices[input_ids]
    trained_embeddings = F.embedding(
        row_indices.clamp(min=0), layer.trainable_tokens_delta[adapter_name].to(dtype)
    )
    if (scale := getattr(layer.base_layer, "embed_scale", None)) is not None:
        trained_embeddings = trained_embeddings * torch.as_tensor(scale).to(dtype)
    return torch.where(row_indices[..., None] < 0, frozen_embeddings, trained_embeddings)


def _project_trainable_tokens(layer: Any, adapter_name: str, hidden_states: Tensor) -> Tensor:
    bias = layer.base_layer.bias
    trained_rows = layer.trainable_tokens_delta[adapter_name].to(hidden_states.dtype)
    trained_logits = F.linear(hidden_states, trained_rows, None if bias is None else bias[layer.token_ids])
    return layer.base_layer(hidden_states).index_copy_(-1, layer.token_ids, trained_logits)
