"""Long padded rows in linear memory, whatever attention code the model has.

A model on the padded path may build a mask, a bias or attention scores for every pair of tokens. So the rows
run a chunk of columns at a time through the model's KV cache interface, as in a chunked prefill. A chunk is
checkpointed, and the gradients of later chunks reach it through its keys and values.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache, DynamicLayer

from preferent.distributed.allocator import release_host_memory

# At this length, a chunk's attention scores take less memory than the activations of a whole row.
CHUNK_LENGTH = 256


class ChunkedOutput(NamedTuple):
    hidden_states: Tensor  # (num_rows, padded_length, hidden_size)
    router_logits: list[Tensor]  # For each layer, (num_rows * padded_length, num_experts), if requested.


class _ChunkCacheLayer(DynamicLayer):
    """A layer's keys and values for one chunk. `update` appends nothing, so it can be recomputed."""

    def __init__(self, past_length: int) -> None:
        super().__init__()
        self._past_length = past_length
        self.past_states: list[tuple[Tensor, Tensor]] = []
        self.new_states: tuple[Tensor, Tensor] | None = None

    def get_seq_length(self) -> int:
        return self._past_length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.new_states = key_states, value_states
        keys, values = zip(*self.past_states, self.new_states, strict=True)
        return torch.cat(keys, -2), torch.cat(values, -2)


def run_in_chunks(
    run_columns: Callable[..., Any], backbone: Any, padded_length: int, chunk_length: int
) -> ChunkedOutput:
    """Call `run_columns(columns, **cache_options)` on consecutive slices, and join the backbone's outputs."""
    # transformers renamed the argument.
    cache_name = "cache" if "cache" in inspect.signature(backbone.forward).parameters else "past_key_values"
    layer_count = backbone.config.get_text_config().num_hidden_layers
    is_on_cpu = backbone.device.type == "cpu"
    states_by_layer: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(layer_count)]

    def run_chunk(start: int) -> tuple[Tensor, list[Tensor], list[tuple[Tensor, Tensor] | None]]:
        if is_on_cpu:
            # A chunk's temporaries are larger than the freed ones, which would otherwise stay resident.
            release_host_memory(use_huge_pages=False)
        layers = [_ChunkCacheLayer(start) for _ in states_by_layer]
        for layer, states in zip(layers, states_by_layer, strict=True):
            layer.past_states = states[: start // chunk_length]
        cache_options = {cache_name: Cache(layers=list(layers)), "use_cache": True}
        output = run_columns(slice(start, start + chunk_length), **cache_options)
        return output[0], getattr(output, "router_logits", None) or [], [layer.new_states for layer in layers]

    hidden_chunks, router_chunks = [], []
    run = partial(checkpoint, run_chunk, use_reentrant=False) if torch.is_grad_enabled() else run_chunk
    for start in range(0, padded_length, chunk_length):
        hidden_states, router_logits, new_states = run(start)
        hidden_chunks.append(hidden_states)
        router_chunks.append([logits.reshape(*hidden_states.shape[:2], -1) for logits in router_logits])
        for states, layer_states in zip(states_by_layer, new_states, strict=True):
            if layer_states:
                states.append(layer_states)
    router_logits = [torch.cat(chunks, 1).flatten(0, 1) for chunks in zip(*router_chunks, strict=True)]
    return ChunkedOutput(torch.cat(hidden_chunks, 1), router_logits)
