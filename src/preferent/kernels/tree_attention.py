"""Attention over packed prefix trees, in Triton kernels that skip the blocks without a visible key.

Shared keys are read in place. `block_attention` describes the slots, and has the reference.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.block_attention import AttentionParams, compute_reference_attention
from preferent.kernels.fast_path import is_on_triton_device, verify_differentiable_op
from preferent.kernels.host_transfer import copy_indices_to_device


class BlockLayout(NamedTuple):
    """The kernels' int32 inputs. The two block lists are sparse matrices, as row offsets and columns."""

    block_size: int
    launch_options: dict[str, int]
    has_window: bool
    bounds: Sequence[
        Tensor
    ]  # Each query's slot and first visible position; each key's subtree end and position.
    keys_by_query: Sequence[Tensor]
    queries_by_key: Sequence[Tensor]


def supports_tree_attention(query: Tensor, value: Tensor, params: AttentionParams, has_window: bool) -> bool:
    """The first call for each configuration compiles the kernels, and checks them against the reference."""
    return is_on_triton_device(query) and _verify_kernels(
        query.device,
        query.dtype,
        (query.shape[1], query.shape[3]),
        (value.shape[1], value.shape[3]),
        params.softcap,
        params.sinks is not None,
        has_window,
        torch.is_grad_enabled(),
    )


class TreeAttention:
    """`positions` and `subtree_ends` are (num_slots,), and `query_slots` is (num_queries,) and sorted.

    A query sees its last `window` positions, or all.
    """

    def __init__(
        self,
        positions: np.ndarray,
        subtree_ends: np.ndarray,
        query_slots: np.ndarray,
        window: int | None = None,
    ) -> None:
        self._positions, self._subtree_ends, self._query_slots = positions, subtree_ends, query_slots
        self._has_window = window is not None
        self._first_positions = positions[query_slots] - (window or len(positions)) + 1
        self._layout_by_head_bytes: dict[int, BlockLayout] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return (1, num_queries, num_heads, value_dim).

        `query` is (1, num_heads, num_queries, key_dim), `key` is (1, num_kv_heads, num_slots, key_dim), and
        `value` is (1, num_kv_heads, num_slots, value_dim).
        """
        from preferent.kernels.triton_kernels.tree_attention import TreeAttentionFunction

        head_bytes = max(query.shape[3], value.shape[3]) * query.itemsize
        if head_bytes not in self._layout_by_head_bytes:
            self._layout_by_head_bytes[head_bytes] = self._build_layout(query, head_bytes)
        layout = self._layout_by_head_bytes[head_bytes]
        tensors = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value))
        return TreeAttentionFunction.apply(*tensors, params.sinks, layout, params.scale, params.softcap)

    def _build_layout(self, query: Tensor, head_bytes: int) -> BlockLayout:
        block_size, launch_options = _select_tiling(head_bytes, query.dtype)
        is_needed = self.find_needed_blocks(block_size)
        # The queries and keys that fill the last blocks are masked by a slot or a subtree end of -1.
        bounds = self._query_slots, self._first_positions, self._subtree_ends, self._positions
        arrays = [np.concatenate([values, np.full(block_size, -1)]) for values in bounds]
        for matrix in (is_needed, is_needed.T):
            arrays += [np.concatenate([[0], matrix.sum(1).cumsum()]), matrix.nonzero()[1]]
        tensors = copy_indices_to_device(arrays, query.device, np.int32)
        return BlockLayout(
            block_size, launch_options, self._has_window, tensors[:4], tensors[4:6], tensors[6:]
        )

    def find_needed_blocks(self, block_size: int) -> np.ndarray:
        """Return (num_query_blocks, num_key_blocks): False only where no query sees any key."""
        key_starts = np.arange(0, len(self._positions), block_size)
        query_starts = np.arange(0, len(self._query_slots), block_size)
        is_needed = key_starts <= np.maximum.reduceat(self._query_slots, query_starts)[:, None]
        is_needed &= (
            np.maximum.reduceat(self._subtree_ends, key_starts) > self._query_slots[query_starts, None]
        )
        first_positions = np.minimum.reduceat(self._first_positions, query_starts)
        return is_needed & (np.maximum.reduceat(self._positions, key_starts) >= first_positions[:, None])


def _select_tiling(head_bytes: int, dtype: torch.dtype) -> tuple[int, dict[str, int]]:
    """Return a block size and launch options that fit the 99 KB of shared memory of a consumer card."""
    if dtype == torch.float32:
        return 32 if head_bytes <= 512 else 16, {"num_warps": 4, "num_stages": 1}
    if head_bytes <= 256:
        return 64, {"num_warps": 4, "num_stages": 3 if head_bytes <= 128 else 2}
    return 32 if head_bytes <= 512 else 16, {"num_warps": 4, "num_stages": 2}


@cache
def _verify_kernels(
    device: torch.device,
    dtype: torch.dtype,
    query_shape: tuple[int, int],
    value_shape: tuple[int, int],
    softcap: float | None,
    has_sinks: bool,
    has_window: bool,
    with_gradients: bool,
) -> bool:
    (head_count, key_dim), (kv_head_count, value_dim) = query_shape, value_shape
    # One prompt with two completions, in more blocks than the kernels' loops have pipeline stages.
    lengths = np.array([20, 45, 15]) * (1 if dtype == torch.float32 else 3)
    prompt_length, first_end, slot_count = lengths.cumsum().tolist()
    positions = np.concatenate([np.arange(first_end), prompt_length + np.arange(lengths[2])])
    subtree_ends = np.repeat([slot_count, first_end, slot_count], lengths)
    slots, window = np.arange(slot_count), 24 if has_window else None
    mask = (slots <= slots[:, None]) & (slots[:, None] < subtree_ends)
    mask &= positions[:, None] - positions < (window or slot_count)

    def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        params = AttentionParams(key_dim**-0.5, softcap, sinks)
        return TreeAttention(positions, subtree_ends, slots, window)(query, key, value, params)

    def attend_densely(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        # On the host, the reference is exact even while TF32 is enabled.
        params = AttentionParams(key_dim**-0.5, softcap, None if sinks is None else sinks.cpu())
        return compute_reference_attention(
            query.cpu(), key.cpu(), value.cpu(), torch.from_numpy(mask), params
        ).to(device)

    shapes = [
        (1, head_count, slot_count, key_dim),
        (1, kv_head_count, slot_count, key_dim),
        (1, kv_head_count, slot_count, value_dim),
    ]
    sink_shapes = [(head_count,)] if has_sinks else []
    return verify_differentiable_op(
        "tree attention",
        attend_in_blocks,
        attend_densely,
        [*shapes, *sink_shapes],
        device,
        dtype,
        with_gradients,
    )
