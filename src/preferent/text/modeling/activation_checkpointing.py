"""Activation checkpointing: of every pass on request, and automatically of a pass that is too large."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from preferent.text.modeling import patching
from preferent.text.modeling.model_shape import count_active_experts, get_text_model

# A linear-attention or state-space layer saves about this many fp32 vectors of `hidden_size` for each token.
_RECURRENT_VECTOR_COUNT = 40
_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "hybrid")

_uncheckpointed_limits: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()

ContextFactory = Callable[[], AbstractContextManager[Any]]


class ActivationBytes(NamedTuple):
    """The peak of a training pass for each token, without and with checkpointing."""

    stored: int
    checkpointed: int


def estimate_activation_bytes(model: Any, dtype: torch.dtype) -> ActivationBytes:
    config = model.config.get_text_config()
    hidden_size, layer_count = config.hidden_size, config.num_hidden_layers
    sizes = [getattr(config, name, None) for name in ("moe_intermediate_size", "intermediate_size")]
    intermediate_size = next((size for size in sizes if isinstance(size, int)), 4 * hidden_size)
    # The fused feed-forward block saves its two projections. That of an expert saves its products too.
    if expert_count := count_active_experts(config):
        feed_forward_size = expert_count * (4 * intermediate_size + 3 * hidden_size)
    else:
        feed_forward_size = 2 * intermediate_size
    layer_bytes = (10 * hidden_size + feed_forward_size) * dtype.itemsize
    recurrent_count = sum(
        name in _RECURRENT_LAYER_TYPES for name in getattr(config, "layer_types", None) or ()
    )
    recurrent_bytes = _RECURRENT_VECTOR_COUNT * hidden_size * 4
    # The backward pass of one layer holds about twice its activations, and a trained head keeps its logits.
    head = model.get_output_embeddings()
    has_trained_head = head is not None and any(parameter.requires_grad for parameter in head.parameters())
    transient_bytes = 2 * (layer_bytes + bool(recurrent_count) * recurrent_bytes)
    transient_bytes += has_trained_head * config.vocab_size * dtype.itemsize
    return ActivationBytes(
        transient_bytes + layer_count * layer_bytes + recurrent_count * recurrent_bytes,
        transient_bytes + layer_count * hidden_size * dtype.itemsize,
    )


def list_transformer_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that are units of checkpointing and of sharding, nested ones first.

    A vision tower's are not, since it runs only on the ranks and in the passes that have a new image.
    """
    modules = get_text_model(model).modules()
    return [layer for layer in modules if isinstance(layer, GradientCheckpointingLayer)][::-1]


def enable_checkpointing(model: nn.Module) -> None:
    """The switch in transformers works only in training mode, which would also enable dropout."""
    limit_uncheckpointed_tokens(model, 0)


def limit_uncheckpointed_tokens(model: nn.Module, token_count: int) -> None:
    """Make every training pass of `model` over more than `token_count` tokens use checkpointing."""
    _uncheckpointed_limits[model] = min(token_count, _uncheckpointed_limits.get(model, token_count))


def needs_checkpointing(model: nn.Module, token_count: int) -> bool:
    return torch.is_grad_enabled() and token_count > _uncheckpointed_limits.get(model, token_count)


@contextmanager
def checkpoint_layers(model: Any, recompute_context: ContextFactory) -> Iterator[None]:
    """Checkpoint every layer. Recomputation runs in `recompute_context()`."""
    options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), recompute_context())}
    forward_by_layer = {
        layer: partial(checkpoint, layer.forward, **options) for layer in list_transformer_layers(model)
    }
    with patching.override_forwards(forward_by_layer):
        yield
