"""Block-sparse attention over packed prefix trees, on any device.

The tokens occupy slots in depth-first order. Slot `j` is slot `i` or one of its ancestors exactly when
`j <= i < subtree_ends[j]`, and `positions` are the depths. `group_size` is the number of query heads per
key-value head.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from preferent.kernels.host_transfer import copy_to_device

_CPU_BLOCK_SIZE, _ACCELERATOR_BLOCK_SIZE = 128, 1024
# With more keys, a block's attention weights are recomputed in the backward pass, so memory stays linear.
_MAX_SAVED_KEYS = 512
# Likewise, a block caches its dense mask only up to this many keys per query.
_MAX_CACHED_KEYS_PER_QUERY = 8
# With few distinct shapes, the matmul library's kernels stay cached.
_QUERY_ALIGNMENT = _KEY_ALIGNMENT = 16
# On a CPU, the fixed cost of a block and the cost of gathering one key, in query-key pairs.
_BLOCK_COST, _KEY_COST = 2500, 6

# Takes query positions and key positions, which broadcast. Returns True where the key is visible.
MaskFunction = Callable[[Tensor, Tensor], Tensor]


class AttentionParams(NamedTuple):
    """The scale and the soft cap of a layer's attention logits, and its sink logits (num_heads,)."""

    scale: float
    softcap: float | None
    sinks: Tensor | None

    @property
    def is_standard(self) -> bool:
        return not self.softcap and self.sinks is None


def compute_reference_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams
) -> Tensor:
    """Dense attention under the boolean `mask` (num_queries, num_keys), with `BlockAttention`'s shapes."""
    group_size = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)
    logits = query @ key.mT * params.scale
    if params.softcap:
        logits = torch.tanh(logits / params.softcap) * params.softcap
    logits = logits.masked_fill(~mask, -torch.inf)
    log_normalizers = logits.logsumexp(-1, keepdim=True)
    if params.sinks is not None:
        log_normalizers = torch.logaddexp(log_normalizers, params.sinks[:, None, None])
    return ((logits - log_normalizers).exp() @ value).transpose(1, 2)


def build_attention_bias(mask: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """Convert a boolean `mask` (..., num_queries, num_keys) to an additive one, with each row repeated."""
    bias = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
    return bias.repeat_interleave(group_size, -2)


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, params: AttentionParams
) -> Tensor:
    """Grouped-query attention, with the heads of each group as consecutive rows of `query`.

    `query` and the result are (batch_size, num_kv_heads, num_queries * group_size, head_dim). `key` and
    `value` are (batch_size, num_kv_heads, num_keys, head_dim). `bias` is from `build_attention_bias`.
    """
    if not query.is_cpu and params.is_standard:
        return F.scaled_dot_product_attention(query, key, value, bias, scale=params.scale)
    logits = (query * params.scale) @ key.mT
    if params.softcap:
        logits = torch.tanh(logits / params.softcap) * params.softcap
    if params.sinks is None:
        return (logits + bias).softmax(-1) @ value
    sinks = params.sinks.view(key.shape[-3], -1)
    sinks = sinks.repeat(1, query.shape[-2] // sinks.shape[1])[..., None].expand(*logits.shape[:-1], 1)
    return torch.cat([logits + bias, sinks], -1).softmax(-1)[..., :-1] @ value


class QueryBlock:
    """The keys that a slice of queries attends to, and their mask, in memory linear in the slot count.

    `key_indices` is (num_keys,) and `mask` is (num_queries, num_keys), on the host. Most keys of a long
    sequence are consecutive and visible to all queries, so only index ranges and the other mask columns are
    copied to `device`.
    """

    def __init__(
        self,
        query_slice: slice,
        key_indices: Tensor,
        mask: Tensor,
        max_cached_keys: int,
        device: torch.device,
    ) -> None:
        self.query_slice, self.key_count = query_slice, len(key_indices)
        self._bias_by_group_size: dict[int, Tensor] = {}
        masked_columns = (~mask.all(0)).nonzero()[:, 0]
        self._first_masked_column = int(masked_columns[0]) if len(masked_columns) else self.key_count
        self._key_indices = copy_to_device(key_indices, device) if self.key_count <= max_cached_keys else None
        if self._key_indices is not None:
            self._mask = copy_to_device(mask[:, self._first_masked_column :], device)
            return
        ranges = (key_indices - torch.arange(self.key_count)).unique_consecutive(return_counts=True)
        self._range_offsets, self._range_lengths = (copy_to_device(values, device) for values in ranges)
        self._masked_columns = copy_to_device(masked_columns - self._first_masked_column, device)
        self._mask = copy_to_device(mask[:, masked_columns], device)

    def get_rows(self, group_size: int) -> slice:
        """Return the block's rows in a tensor with one row for each query and head of a group."""
        return slice(self.query_slice.start * group_size, self.query_slice.stop * group_size)

    def build_keys_and_bias(self, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the key indices (num_keys,), and the bias of the last keys. All queries see the others.

        The bias has `num_queries * group_size` rows.
        """
        if self._key_indices is not None:
            if group_size not in self._bias_by_group_size:
                self._bias_by_group_size[group_size] = build_attention_bias(self._mask, group_size, dtype)
            return self._key_indices, self._bias_by_group_size[group_size]
        offsets = self._range_offsets.repeat_interleave(self._range_lengths, output_size=self.key_count)
        shape = len(self._mask) * group_size, self.key_count - self._first_masked_column
        bias = offsets.new_zeros(shape, dtype=dtype)
        bias.index_copy_(1, self._masked_columns, build_attention_bias(self._mask, group_size, dtype))
        return offsets + torch.arange(self.key_count, device=offsets.device), bias


class BlockAttention:
    """Each block of queries is multiplied only by the keys that at least one of them attends to.

    `positions` and `subtree_ends` are (num_slots,), and `query_slots` is (num_queries,) and sorted.
    `mask_function` is evaluated on the host. With `key_stops` (num_slots,), which must not decrease, the
    query in slot `i` also sees the later slots before `key_stops[i]`, as the tokens of an image may.
    """

    def __init__(
        self,
        positions: np.ndarray,
        subtree_ends: np.ndarray,
        query_slots: np.ndarray,
        device: torch.device,
        mask_function: MaskFunction,
        key_stops: np.ndarray | None = None,
    ) -> None:
        self._is_cpu = device.type == "cpu"
        block_size = _CPU_BLOCK_SIZE if self._is_cpu else _ACCELERATOR_BLOCK_SIZE
        stops = query_slots + 1 if key_stops is None else key_stops[query_slots]
        slot_positions, slot_ends = torch.from_numpy(positions), torch.from_numpy(subtree_ends)
        self.blocks: list[QueryBlock] = []
        # Largest first, so that each block's temporaries fit the heap memory that the previous one freed.
        for query_slice in reversed(_split_queries(positions[query_slots], self._is_cpu)):
            slots, block_stops = query_slots[query_slice], stops[query_slice]
            key_slots = torch.from_numpy(np.flatnonzero(subtree_ends[: block_stops[-1]] > slots[0]))
            rows = torch.from_numpy(slots)[:, None]
            mask = (key_slots < torch.from_numpy(block_stops)[:, None]) & (rows < slot_ends[key_slots])
            mask = mask & mask_function(slot_positions[rows], slot_positions[key_slots])
            is_attended = mask.any(0)
            padding = (0, -int(is_attended.sum()) % _KEY_ALIGNMENT)
            key_slots, mask = F.pad(key_slots[is_attended], padding), F.pad(mask[:, is_attended], padding)
            self.blocks.append(
                QueryBlock(query_slice, key_slots, mask, block_size * _MAX_CACHED_KEYS_PER_QUERY, device)
            )
        self.blocks.reverse()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return (1, num_queries, num_heads, head_dim).

        `query` is (1, num_heads, num_queries, head_dim), and `key` and `value` are
        (1, num_kv_heads, num_slots, head_dim).
        """
        group_size = query.shape[1] // key.shape[1]
        # From here on, queries and outputs are (num_queries, num_kv_heads, group_size, head_dim).
        query = query.squeeze(0).transpose(0, 1).unflatten(1, (-1, group_size))
        key, value = key.squeeze(0), value.squeeze(0)
        if self._is_cpu and params.is_standard:
            return BlockAttentionFunction.apply(query, key, value, self.blocks, params.scale).flatten(1, 2)[
                None
            ]

        def attend_block(block: QueryBlock, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            key_indices, bias = block.build_keys_and_bias(group_size, query.dtype)
            bias = F.pad(bias, (block.key_count - bias.shape[1], 0))
            keys, values = (tensor.index_select(1, key_indices)[None] for tensor in (key, value))
            output = compute_attention(
                _fold_groups(query[block.query_slice])[None], keys, values, bias, params
            )
            return _unfold_groups(output[0], group_size)

        # Growing temporaries between retained outputs would fragment the heap, so long inputs run in reverse.
        is_long = max(block.key_count for block in self.blocks) > _CPU_BLOCK_SIZE * _MAX_CACHED_KEYS_PER_QUERY
        blocks = reversed(self.blocks) if is_long else self.blocks
        outputs = [
            checkpoint(attend_block, block, query, key, value, use_reentrant=False) for block in blocks
        ]
        if is_long:
            outputs.reverse()
        return torch.cat(outputs).flatten(1, 2)[None]


def _split_queries(positions: np.ndarray, is_cpu: bool) -> list[slice]:
    """On a CPU, minimize the total cost. A block's keys are its own slots and its first slot's ancestors."""
    if not is_cpu:
        starts = range(0, len(positions), _ACCELERATOR_BLOCK_SIZE)
        return [slice(start, start + _ACCELERATOR_BLOCK_SIZE) for start in starts]
    ancestor_counts = positions[::_QUERY_ALIGNMENT].tolist()
    # For each aligned prefix of the queries: its least cost, and where its last block starts.
    solutions = [(0, 0)]
    for stop in range(1, len(ancestor_counts) + 1):
        candidates = []
        for start in range(max(0, stop - _CPU_BLOCK_SIZE // _QUERY_ALIGNMENT), stop):
            query_count = (stop - start) * _QUERY_ALIGNMENT
            cost = _BLOCK_COST + (query_count + _KEY_COST) * (ancestor_counts[start] + query_count)
            candidates.append((solutions[start][0] + cost, start))
        solutions.append(min(candidates))
    boundaries = [len(ancestor_counts)]
    while boundaries[-1]:
        boundaries.append(solutions[boundaries[-1]][1])
    return [
        slice(start * _QUERY_ALIGNMENT, stop * _QUERY_ALIGNMENT) for start, stop in pairwise(boundaries[::-1])
    ]


class BlockAttentionFunction(torch.autograd.Function):
    """On a CPU, plain matmuls on blocks that fit the cache are three times as fast as the fused kernel."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[QueryBlock], scale: float
    ) -> Tensor:
        # One gather reads a slot's keys and values.
        key_values = torch.cat([key.transpose(0, 1), value.transpose(0, 1)], 2)
        ctx.blocks, ctx.scale, ctx.sizes = blocks, scale, [key.shape[2], value.shape[2]]
        ctx.group_size = group_size = query.shape[2]
        all_queries = query.new_empty(query.shape[1], len(query) * group_size, query.shape[3])
        torch.mul(query, scale, out=_unfold_groups(all_queries, group_size))
        outputs, saved_weights = query.new_empty(*query.shape[:-1], value.shape[-1]), []
        for block in reversed(blocks):
            key_indices, bias = block.build_keys_and_bias(group_size, query.dtype)
            keys, values = (
                key_values.index_select(0, key_indices).transpose(0, 1).split_with_sizes(ctx.sizes, 2)
            )
            weights = _compute_attention_weights(all_queries[:, block.get_rows(group_size)], keys, bias)
            outputs[block.query_slice] = _unfold_groups(torch.bmm(weights, values), group_size)
            saved_weights.append(weights if block.key_count <= _MAX_SAVED_KEYS else None)
        ctx.save_for_backward(all_queries, key_values, *reversed(saved_weights))
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        all_queries, key_values, *saved_weights = ctx.saved_tensors
        group_size, all_grads = ctx.group_size, _fold_groups(grad_output)
        grad_query = grad_output.new_empty(*grad_output.shape[:-1], all_queries.shape[-1])
        grad_key_values = torch.zeros_like(key_values)
        for block, weights in zip(ctx.blocks, saved_weights, strict=True):
            rows = block.get_rows(group_size)
            queries, grads = all_queries[:, rows], all_grads[:, rows]
            key_indices, bias = block.build_keys_and_bias(group_size, queries.dtype)
            keys, values = (
                key_values.index_select(0, key_indices).transpose(0, 1).split_with_sizes(ctx.sizes, 2)
            )
            if weights is None:
                weights = _compute_attention_weights(queries, keys, bias)
            # torch has no public name for the fused backward pass of softmax.
            grad_logits = torch._softmax_backward_data(
                torch.bmm(grads, values.mT), weights, -1, weights.dtype
            )
            grad_keys, grad_values = torch.bmm(grad_logits.mT, queries), torch.bmm(weights.mT, grads)
            grad_key_values.index_add_(
                0, key_indices, torch.cat([grad_keys.transpose(0, 1), grad_values.transpose(0, 1)], 2)
            )
            grad_queries = _unfold_groups(torch.bmm(grad_logits, keys), group_size)
            torch.mul(grad_queries, ctx.scale, out=grad_query[block.query_slice])
        grad_key, grad_value = grad_key_values.transpose(0, 1).split_with_sizes(ctx.sizes, 2)
        return grad_query, grad_key, grad_value, None, None


def _fold_groups(tensor: Tensor) -> Tensor:
    """From (tokens, num_kv_heads, group_size, head_dim) to (num_kv_heads, tokens * group_size, head_dim)."""
    return tensor.transpose(0, 1).flatten(1, 2)


def _unfold_groups(tensor: Tensor, group_size: int) -> Tensor:
    return tensor.unflatten(1, (-1, group_size)).transpose(0, 1)


def _compute_attention_weights(scaled_queries: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    logits = torch.bmm(scaled_queries, keys.mT)
    logits[..., logits.shape[2] - bias.shape[1] :].add_(bias)
    return torch.softmax(logits, -1, out=logits)
