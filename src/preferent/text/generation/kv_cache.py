"""The device memory of decoding: each attention layer's pages, and the states of recurrent layers."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from preferent.kernels.block_attention import AttentionParams, MaskFunction
from preferent.kernels.paged_attention import KVPages, supports_paged_kernel
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.packed_attention import AttentionFunction

# A mask that lets this position attend to position 0 has no window.
_PROBE_POSITION = 2**30


class AttentionLayer(NamedTuple):
    pages: KVPages
    window_mask: MaskFunction | None  # None if a query attends to every earlier token.
    has_kernel: bool


class KVCache:
    """Empty until it is resized. One forward pass shows which layers need pages, and of which shape."""

    def __init__(self, engine: Engine) -> None:
        self.layers: dict[nn.Module, AttentionLayer] = {}
        self.pages: list[KVPages] = []  # Without the layers that reuse another layer's keys and values.
        self.states = engine.recurrent_layers.create_cache(1) if engine.recurrent_layers else None
        pages_by_inputs: list[tuple[Tensor, Tensor, KVPages]] = []

        def record_layer(
            window_mask: MaskFunction | None,
            layer: nn.Module,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            params: AttentionParams,
        ) -> Tensor:
            pages = next(
                (entry[2] for entry in pages_by_inputs if entry[0] is key and entry[1] is value), None
            )
            if pages is None:
                pages = KVPages(move_tokens_first(key), move_tokens_first(value))
                pages_by_inputs.append((key, value, pages))
                self.pages.append(pages)
            query, value = move_tokens_first(query), move_tokens_first(value)
            has_kernel = supports_paged_kernel(query, value, params, window_mask is not None)
            self.layers[layer] = AttentionLayer(pages, window_mask, has_kernel)
            return query.new_zeros(1, *query.shape[:2], value.shape[2])

        def build_recorder(mask_function: MaskFunction) -> AttentionFunction:
            is_causal = mask_function(zero + _PROBE_POSITION, zero).all()
            return partial(record_layer, None if is_causal else mask_function)

        zero = torch.zeros(1, dtype=torch.long, device=engine.device)
        recurrence = self.states.build_step(zero) if self.states else None
        engine.run_backbone(build_recorder, zero, zero, zero + 1, recurrence=recurrence)

    @property
    def page_bytes(self) -> int:
        """The size of one page over all layers."""
        return sum(pages.page_bytes for pages in self.pages)

    def resize_pages(self, page_count: int) -> None:
        """Works layer by layer, so that only one layer's pages exist twice at a time."""
        for pages in self.pages:
            pages.resize(page_count)


def compute_window_starts(mask_function: MaskFunction, length: int, device: torch.device) -> Tensor:
    """Return the first key that each of `length` positions attends to, by binary search.

    The visible keys of a sliding window or a chunk are consecutive, and end at the query.
    """
    positions = torch.arange(length, device=device)
    lower_bounds, upper_bounds = torch.zeros_like(positions), positions
    for _ in range(length.bit_length()):
        midpoints = (lower_bounds + upper_bounds) // 2
        is_visible = mask_function(positions, midpoints)
        lower_bounds = lower_bounds.where(is_visible, midpoints + 1)
        upper_bounds = midpoints.where(is_visible, upper_bounds)
    return upper_bounds


def move_tokens_first(states: Tensor) -> Tensor:
    """View (1, num_heads, num_tokens, head_dim) as (num_tokens, num_heads, head_dim)."""
    return states[0].transpose(0, 1)
