"""Attention over packed prefix trees, in one call of CUDA's variable-length FlashAttention.

The slots split into segments, in which each token is the child of the previous one. A segment is one query
sequence, and its keys are its ancestors' and its own. The causal mask is aligned at the bottom right.
This is the fallback of `tree_attention` where Triton cannot run. `block_attention` describes the layout, and
has the reference.
"""

from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.block_attention import AttentionParams, compute_reference_attention
from preferent.kernels.fast_path import verify_differentiable_op
from preferent.kernels.host_transfer import copy_indices_to_device, copy_to_device


def supports_varlen_attention(query: Tensor, value: Tensor) -> bool:
    head_dim = query.shape[-1]
    supports_head_dim = head_dim == value.shape[-1] and head_dim % 8 == 0 and head_dim <= 256
    is_supported = query.is_cuda and query.dtype == torch.bfloat16 and supports_head_dim
    return is_supported and _verify_kernel(query.device, head_dim)


class VarlenAttention:
    """`subtree_ends` is (num_slots,), and `query_slots` is (num_queries,) and sorted.

    A query sees its last `window` positions, or all.
    """

    def __init__(
        self,
        subtree_ends: np.ndarray,
        query_slots: np.ndarray,
        device: torch.device,
        window: int | None = None,
    ) -> None:
        self._window_options = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        previous_slots, slots = query_slots[:-1], query_slots[1:]
        is_first = (subtree_ends[previous_slots] <= slots) | (slots - previous_slots > 1)
        query_offsets = np.array([0, *np.flatnonzero(is_first) + 1, len(query_slots)])
        key_indices_by_segment = []
        for start, stop in pairwise(query_offsets):
            ancestors = np.flatnonzero(subtree_ends[: query_slots[start]] > query_slots[start])
            key_indices_by_segment.append(
                np.concatenate([ancestors[-(window or 0) :], query_slots[start:stop]])
            )
        offsets = np.array([query_offsets, np.cumsum([0, *map(len, key_indices_by_segment)])])
        self.key_indices, self.query_offsets, self.key_offsets = copy_indices_to_device(
            [np.concatenate(key_indices_by_segment), *offsets], device, np.int32
        )
        self._max_query_length, self._max_key_length = np.diff(offsets).max(1).tolist()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Map (1, num_heads, num_tokens, head_dim) inputs to (1, num_queries, num_heads, head_dim)."""
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        # The public `varlen_attn` wraps this op, but has no grouped-query attention in torch 2.11.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            key.index_select(0, self.key_indices),
            value.index_select(0, self.key_indices),
            self.query_offsets,
            self.key_offsets,
            self._max_query_length,
            self._max_key_length,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            **self._window_options,
        )
        return output[None]


@cache
def _verify_kernel(device: torch.device, head_dim: int) -> bool:
    """FlashAttention is missing on old cards and in some builds of torch."""
    scale, slots = head_dim**-0.5, np.arange(16)
    mask = (slots <= slots[:, None]) & (slots[:, None] - slots < 5)

    def attend_in_segments(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return VarlenAttention(np.full(16, 16), slots, device, window=5)(query, key, value, scale)

    def attend_densely(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        params = AttentionParams(scale, None, None)
        return compute_reference_attention(query, key, value, copy_to_device(mask, device), params)

    shapes = [(1, 4, 16, head_dim), (1, 2, 16, head_dim), (1, 2, 16, head_dim)]
    return verify_differentiable_op(
        "FlashAttention", attend_in_segments, attend_densely, shapes, device, torch.bfloat16
    )
