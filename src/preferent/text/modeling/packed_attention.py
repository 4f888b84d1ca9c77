"""Attention over a packed batch, registered with the transformers attention interface.

The model builds its masks as usual. Each arrives here as a function of positions, so a sliding window or
chunked attention applies along each sequence, with no knowledge of the architecture.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from preferent.kernels.block_attention import (
    AttentionParams,
    BlockAttention,
    MaskFunction,
)
from preferent.kernels.fast_path import is_on_triton_device
from preferent.kernels.tree_attention import TreeAttention, supports_tree_attention
from preferent.kernels.varlen_attention import VarlenAttention, supports_varlen_attention
from preferent.text.data.image_tokens import find_attention_ends
from preferent.text.data.prefix_tree import PackedBatch, TokenIds

ATTENTION_IMPLEMENTATION = "preferent"


class UnsupportedArchitectureError(Exception):
    """The model uses the attention interface in a way that packed attention does not support."""


class AttentionFunction(Protocol):
    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, /
    ) -> Tensor:
        """Map (1, num_heads, num_tokens, head_dim) inputs to (1, num_tokens, num_heads, head_dim)."""


# Called once for each type of mask in a forward pass. The layers with that mask share the result.
AttentionFactory = Callable[[MaskFunction], AttentionFunction]

_attention_factory: ContextVar[AttentionFactory] = ContextVar("attention_factory")


@contextmanager
def use_attention_factory(factory: AttentionFactory) -> Iterator[None]:
    token = _attention_factory.set(factory)
    try:
        yield
    finally:
        _attention_factory.reset(token)


def transform_masks(transform: Callable[[MaskFunction], MaskFunction]) -> AbstractContextManager[None]:
    """Apply `transform` to each mask function before the current attention factory receives it."""
    factory = _attention_factory.get()
    return use_attention_factory(lambda mask_function: factory(transform(mask_function)))


def _build_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> AttentionFunction:
    """Return an attention function, which the model passes to its layers instead of a mask tensor."""
    zero = torch.zeros((), dtype=torch.long)  # The batch index and the head index.

    def compute_mask(query_positions: Tensor, key_positions: Tensor) -> Tensor:
        return mask_function(zero, zero, query_positions, key_positions)

    return _attention_factory.get()(compute_mask)


def _run_attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: AttentionFunction,
    **options: Any,
) -> tuple[Tensor, None]:
    if not callable(attention_mask):
        raise UnsupportedArchitectureError(f"{type(layer).__name__} replaces the attention mask")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    params = AttentionParams(scale, options.get("softcap"), options.get("s_aux"))
    return attention_mask(layer, query, key, value, params), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _run_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, _build_mask)


class PackedAttention:
    """An `AttentionFunction` that selects the fastest kernel for the mask, the device and the layer.

    Only the sorted `query_slots` have a query, by default those after the first `cached_length`.
    """

    def __init__(
        self,
        batch: PackedBatch,
        device: torch.device,
        mask_function: MaskFunction,
        cached_length: int = 0,
        query_slots: np.ndarray | None = None,
    ) -> None:
        self._batch, self._device, self._mask_function = batch, device, mask_function
        self._query_slots = np.arange(cached_length, len(batch.ids)) if query_slots is None else query_slots

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        if is_on_triton_device(query) and self._is_sliding_causal:
            if supports_tree_attention(query, value, params, self._window is not None):
                return self._tree_attention(query, key, value, params)
            if params.is_standard and supports_varlen_attention(query, value):
                return self._varlen_attention(query, key, value, params.scale)
        return self._block_attention(query, key, value, params)

    @cached_property
    def _tree_attention(self) -> TreeAttention:
        return TreeAttention(self._batch.positions, self._batch.subtree_ends, self._query_slots, self._window)

    @cached_property
    def _varlen_attention(self) -> VarlenAttention:
        return VarlenAttention(self._batch.subtree_ends, self._query_slots, self._device, self._window)

    @cached_property
    def _block_attention(self) -> BlockAttention:
        positions, subtree_ends = self._batch.positions, self._batch.subtree_ends
        return BlockAttention(
            positions, subtree_ends, self._query_slots, self._device, self._compute_mask, self._key_stops
        )

    @cached_property
    def _key_stops(self) -> np.ndarray | None:
        """Gemma attends in both directions within an image."""
        key_stops = find_attention_ends(self._batch)
        is_bidirectional = key_stops is not None and self._compute_mask(torch.tensor([0]), torch.tensor([1]))
        return key_stops if is_bidirectional else None

    @cached_property
    def _window(self) -> int | None:
        """The number of positions that the last one sees, or None if it sees all."""
        positions = torch.arange(int(self._batch.positions.max()) + 1)
        visible_count = int(self._compute_mask(positions[-1:], positions).sum())
        return None if visible_count == len(positions) else visible_count

    @cached_property
    def _is_sliding_causal(self) -> bool:
        """Whether every position sees just its last `_window` positions, unlike in chunked attention."""
        if self._key_stops is not None:
            return False
        positions = torch.arange(int(self._batch.positions.max()) + 1)
        first_positions = (positions - (self._window or len(positions)) + 1).clamp(min=0)
        sees_first = self._compute_mask(positions, first_positions)
        sees_earlier = self._compute_mask(positions, (first_positions - 1).clamp(min=0)) & (
            first_positions > 0
        )
        return bool((sees_first & ~sees_earlier & self._compute_mask(positions, positions)).all())

    def _compute_mask(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Evaluate the mask on the host. Only one that holds tensors on the device has to wait for it."""
        try:
            mask = self._mask_function(query_positions, key_positions)
        except RuntimeError:
            mask = self._mask_function(query_positions.to(self._device), key_positions.to(self._device))
        return mask.cpu()


class PrefixKVCache:
    """The keys and values of a prefix that many batches share. A pass with `cached_length=0` stores them."""

    def __init__(self, token_ids: TokenIds) -> None:
        self.token_ids = token_ids
        self._kv_by_layer: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def build_attention(
        self, batch: PackedBatch, device: torch.device, mask_function: MaskFunction, cached_length: int
    ) -> AttentionFunction:
        attention = PackedAttention(batch, device, mask_function, cached_length)

        def attend_with_prefix(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
        ) -> Tensor:
            if cached_length:
                cached_key, cached_value = self._kv_by_layer[layer]
                key, value = torch.cat([cached_key, key], 2), torch.cat([cached_value, value], 2)
            else:
                self._kv_by_layer[layer] = key, value
            return attention(layer, query, key, value, params)

        return attend_with_prefix
