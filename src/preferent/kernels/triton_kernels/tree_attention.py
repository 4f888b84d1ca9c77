"""FlashAttention-2 (Dao 2023) under the mask of a prefix tree. `tree_attention` builds the block lists.

The backward pass has one kernel for the queries and one for the keys and values, so it needs no atomics and
is deterministic. Logits are in base 2. Upper-case arguments are compile-time constants.
"""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

from math import e, log2
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from preferent.common.arithmetic import ceil_div
from preferent.kernels.triton_kernels import round_up_to_power_of_2

_LOG2_E = tl.constexpr(log2(e))
_COUNT_NAMES = ["query_count", "key_count"]
# Triton's own style of one line per group of arguments keeps the kernels readable.
# fmt: off


@triton.jit
def _locate_block(
    pointer, stride, start, count, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    """Return the pointers and the mask of `BLOCK` rows from `start`, in a matrix of `count` rows."""
    rows = tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, PADDED_DIM)[None, :]
    mask = start + rows < count
    if DIM < PADDED_DIM:
        mask = mask & (columns < DIM)
    return pointer + start.to(tl.int64) * stride + (rows * stride + columns), mask


@triton.jit
def _load_block(
    pointer, stride, start, count, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    pointers, mask = _locate_block(pointer, stride, start, count, DIM, PADDED_DIM, BLOCK)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store_block(
    block, pointer, stride, start, count, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    pointers, mask = _locate_block(pointer, stride, start, count, DIM, PADDED_DIM, BLOCK)
    tl.store(pointers, block, mask)


@triton.jit
def _multiply(left, right, accumulator=None):
    """In fp32, three TF32 products have nearly full precision. Other dtypes ignore the option."""
    return tl.dot(left, right, accumulator, input_precision="tf32x3")


@triton.jit
def _load_bounds(slot_bounds, position_bounds, indices, AXIS: tl.constexpr, HAS_WINDOW: tl.constexpr):
    """Load the slots and first visible positions of queries, or the subtree ends and positions of keys.

    The results broadcast along `AXIS`.
    """
    slots = tl.load(slot_bounds + indices)
    positions = tl.load(position_bounds + indices) if HAS_WINDOW else slots
    return tl.expand_dims(slots, AXIS), tl.expand_dims(positions, AXIS)


@triton.jit
def _compute_logits(
    products, query_slots, first_positions, key_slots, key_ends, key_positions, scale,
    HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):
    """Return the masked logits and the soft cap's derivative. The bounds broadcast against `products`."""
    if SOFTCAP > 0:
        tanh = 2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1
        logits = tanh * (SOFTCAP * _LOG2_E)
        slope = 1 - tanh * tanh
    else:
        logits = products * (scale * _LOG2_E)
        slope = 1.0
    is_visible = (key_slots <= query_slots) & (query_slots < key_ends)
    if HAS_WINDOW:
        is_visible &= first_positions <= key_positions
    return tl.where(is_visible, logits, -float("inf")), slope


@triton.jit(do_not_specialize=_COUNT_NAMES)
def _attend_kernel(
    output, log_normalizers, sinks, block_offsets, key_blocks,
    query, key, value, slots_by_query, first_positions_by_query, subtree_ends, positions,
    query_head_stride, query_stride, key_head_stride, key_stride, value_head_stride, value_stride,
    query_count, key_count, scale,
    HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    statistic_offset = head * tl.cdiv(query_count, BLOCK) * BLOCK
    block_index = tl.num_programs(1) - 1 - tl.program_id(1)  # Later queries have more keys, so start first.
    start = block_index * BLOCK
    rows = start + tl.arange(0, BLOCK)
    query_slots, first_positions = _load_bounds(slots_by_query, first_positions_by_query, rows, 1, HAS_WINDOW)
    key += head // GROUP_SIZE * key_head_stride
    value += head // GROUP_SIZE * value_head_stride
    query += head * query_head_stride
    queries = _load_block(query, query_stride, start, query_count, KEY_DIM, PADDED_KEY_DIM, BLOCK)

    if sinks is None:
        maxima = tl.full((BLOCK,), -1e30, tl.float32)
        totals = tl.zeros((BLOCK,), tl.float32)
    else:
        maxima = tl.zeros((BLOCK,), tl.float32) + tl.load(sinks + head).to(tl.float32) * _LOG2_E
        totals = tl.full((BLOCK,), 1.0, tl.float32)
    outputs = tl.zeros((BLOCK, PADDED_VALUE_DIM), tl.float32)
    for entry in range(tl.load(block_offsets + block_index), tl.load(block_offsets + block_index + 1)):
        key_start = tl.load(key_blocks + entry) * BLOCK
        keys = _load_block(key, key_stride, key_start, key_count, KEY_DIM, PADDED_KEY_DIM, BLOCK)
        values = _load_block(value, value_stride, key_start, key_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK)
        key_slots = key_start + tl.arange(0, BLOCK)
        key_ends, key_positions = _load_bounds(subtree_ends, positions, key_slots, 0, HAS_WINDOW)
        logits, _ = _compute_logits(
            _multiply(queries, tl.trans(keys)), query_slots, first_positions,
            key_slots[None, :], key_ends, key_positions, scale, HAS_WINDOW, SOFTCAP,
        )
        new_maxima = tl.maximum(maxima, tl.max(logits, 1))
        weights = tl.exp2(logits - new_maxima[:, None])
        correction = tl.exp2(maxima - new_maxima)
        totals = totals * correction + tl.sum(weights, 1)
        outputs = _multiply(weights.to(values.dtype), values, outputs * correction[:, None])
        maxima = new_maxima

    totals = tl.where(rows < query_count, totals, 1.0)
    tl.store(log_normalizers + statistic_offset + rows, maxima + tl.log2(totals))
    _store_block(
        outputs * (1 / totals)[:, None], output + head * VALUE_DIM, HEADS * VALUE_DIM,
        start, query_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK,
    )


@triton.jit(do_not_specialize=_COUNT_NAMES)
def _grad_query_kernel(
    grad_query, deltas, grad_output, output, log_normalizers, block_offsets, key_blocks,
    query, key, value, slots_by_query, first_positions_by_query, subtree_ends, positions,
    query_head_stride, query_stride, key_head_stride, key_stride, value_head_stride, value_stride,
    query_count, key_count, scale,
    HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
):
    """Also writes `deltas`, the inner product of each output and its gradient."""
    head = tl.program_id(0).to(tl.int64)
    statistic_offset = head * tl.cdiv(query_count, BLOCK) * BLOCK
    block_index = tl.num_programs(1) - 1 - tl.program_id(1)
    start = block_index * BLOCK
    rows = start + tl.arange(0, BLOCK)
    query_slots, first_positions = _load_bounds(slots_by_query, first_positions_by_query, rows, 1, HAS_WINDOW)
    key += head // GROUP_SIZE * key_head_stride
    value += head // GROUP_SIZE * value_head_stride
    query += head * query_head_stride
    output += head * VALUE_DIM
    grad_output += head * VALUE_DIM
    queries = _load_block(query, query_stride, start, query_count, KEY_DIM, PADDED_KEY_DIM, BLOCK)
    outputs = _load_block(output, HEADS * VALUE_DIM, start, query_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK)
    grads = _load_block(
        grad_output, HEADS * VALUE_DIM, start, query_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK
    )
    normalizers = tl.load(log_normalizers + statistic_offset + rows)
    delta = tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1)
    tl.store(deltas + statistic_offset + rows, delta)

    grad_queries = tl.zeros((BLOCK, PADDED_KEY_DIM), tl.float32)
    for entry in range(tl.load(block_offsets + block_index), tl.load(block_offsets + block_index + 1)):
        key_start = tl.load(key_blocks + entry) * BLOCK
        keys = _load_block(key, key_stride, key_start, key_count, KEY_DIM, PADDED_KEY_DIM, BLOCK)
        values = _load_block(value, value_stride, key_start, key_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK)
        key_slots = key_start + tl.arange(0, BLOCK)
        key_ends, key_positions = _load_bounds(subtree_ends, positions, key_slots, 0, HAS_WINDOW)
        logits, slope = _compute_logits(
            _multiply(queries, tl.trans(keys)), query_slots, first_positions,
            key_slots[None, :], key_ends, key_positions, scale, HAS_WINDOW, SOFTCAP,
        )
        weights = tl.exp2(logits - normalizers[:, None])
        grad_logits = weights * (_multiply(grads, tl.trans(values)) - delta[:, None]) * slope
        grad_queries = _multiply(grad_logits.to(keys.dtype), keys, grad_queries)
    _store_block(
        grad_queries * scale, grad_query + head * KEY_DIM, HEADS * KEY_DIM,
        start, query_count, KEY_DIM, PADDED_KEY_DIM, BLOCK,
    )


@triton.jit(do_not_specialize=_COUNT_NAMES)
def _grad_key_value_kernel(
    grad_key_value, deltas, grad_output, log_normalizers, block_offsets, query_blocks,
    query, key, value, slots_by_query, first_positions_by_query, subtree_ends, positions,
    query_head_stride, query_stride, key_head_stride, key_stride, value_head_stride, value_stride,
    query_count, key_count, scale,
    HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
):
    """Each query head has its own program, or a shared prompt's few blocks would outlast all the others."""
    head = tl.program_id(0).to(tl.int64)
    statistic_offset = head * tl.cdiv(query_count, BLOCK) * BLOCK
    block_index = tl.program_id(1)
    key_start = block_index * BLOCK
    key_slots = key_start + tl.arange(0, BLOCK)
    key_ends, key_positions = _load_bounds(subtree_ends, positions, key_slots, 1, HAS_WINDOW)
    key += head // GROUP_SIZE * key_head_stride
    value += head // GROUP_SIZE * value_head_stride
    query += head * query_head_stride
    grad_output += head * VALUE_DIM
    keys = _load_block(key, key_stride, key_start, key_count, KEY_DIM, PADDED_KEY_DIM, BLOCK)
    values = _load_block(value, value_stride, key_start, key_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK)

    grad_keys = tl.zeros((BLOCK, PADDED_KEY_DIM), tl.float32)
    grad_values = tl.zeros((BLOCK, PADDED_VALUE_DIM), tl.float32)
    for entry in range(tl.load(block_offsets + block_index), tl.load(block_offsets + block_index + 1)):
        start = tl.load(query_blocks + entry) * BLOCK
        rows = start + tl.arange(0, BLOCK)
        queries = _load_block(query, query_stride, start, query_count, KEY_DIM, PADDED_KEY_DIM, BLOCK)
        grads = _load_block(
            grad_output, HEADS * VALUE_DIM, start, query_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK
        )
        normalizers = tl.load(log_normalizers + statistic_offset + rows)
        delta = tl.load(deltas + statistic_offset + rows)
        # The tiles are transposed here, with one row per key.
        query_slots, first_positions = _load_bounds(
            slots_by_query, first_positions_by_query, rows, 0, HAS_WINDOW
        )
        logits, slope = _compute_logits(
            _multiply(keys, tl.trans(queries)), query_slots, first_positions,
            key_slots[:, None], key_ends, key_positions, scale, HAS_WINDOW, SOFTCAP,
        )
        weights = tl.exp2(logits - normalizers[None, :])
        grad_values = _multiply(weights.to(grads.dtype), grads, grad_values)
        grad_logits = weights * (_multiply(values, tl.trans(grads)) - delta[None, :]) * slope
        grad_keys = _multiply(grad_logits.to(queries.dtype), queries, grad_keys)

    grad_key_value += head * (KEY_DIM + VALUE_DIM)
    _store_block(
        grad_keys * scale, grad_key_value, HEADS * (KEY_DIM + VALUE_DIM),
        key_start, key_count, KEY_DIM, PADDED_KEY_DIM, BLOCK,
    )
    _store_block(
        grad_values, grad_key_value + KEY_DIM, HEADS * (KEY_DIM + VALUE_DIM),
        key_start, key_count, VALUE_DIM, PADDED_VALUE_DIM, BLOCK,
    )


# fmt: on


class TreeAttentionFunction(torch.autograd.Function):
    """The shapes are those of `TreeAttention`, and `layout` is its `BlockLayout`."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        layout: Any,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        _, head_count, query_count, _ = query.shape
        output = query.new_empty(1, query_count, head_count, value.shape[3])
        block_count = ceil_div(query_count, layout.block_size)
        # The statistics of each head fill whole blocks, so their loads are aligned and need no mask.
        log_normalizers = query.new_empty(head_count, block_count * layout.block_size, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, sinks, output, log_normalizers)
        ctx.settings = layout, scale, softcap
        arguments = _list_common_arguments(query, key, value, layout, scale, softcap)
        _attend_kernel[head_count, block_count](
            output, log_normalizers, sinks, *layout.keys_by_query, *arguments, **layout.launch_options
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_normalizers = ctx.saved_tensors
        layout = ctx.settings[0]
        _, head_count, query_count, key_dim = query.shape
        _, kv_head_count, key_count, value_dim = value.shape
        arguments = _list_common_arguments(query, key, value, *ctx.settings)
        grad_output, deltas = grad_output.contiguous(), torch.empty_like(log_normalizers)

        grad_query = query.new_empty(1, query_count, head_count, key_dim)
        tensors = grad_query, deltas, grad_output, output, log_normalizers, *layout.keys_by_query
        _grad_query_kernel[head_count, ceil_div(query_count, layout.block_size)](
            *tensors, *arguments, **layout.launch_options
        )
        grad_key_value = key.new_empty(
            1, key_count, kv_head_count, head_count // kv_head_count, key_dim + value_dim
        )
        tensors = grad_key_value, deltas, grad_output, log_normalizers, *layout.queries_by_key
        _grad_key_value_kernel[head_count, ceil_div(key_count, layout.block_size)](
            *tensors, *arguments, **layout.launch_options
        )
        grad_key, grad_value = grad_key_value.sum(3).transpose(1, 2).split_with_sizes([key_dim, value_dim], 3)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks.float()[:, None] * log2(e) - log_normalizers).exp2()
            grad_sinks = -(sink_weights * deltas).sum(1)
        return grad_query.transpose(1, 2), grad_key, grad_value, grad_sinks, None, None, None


def _list_common_arguments(
    query: Tensor, key: Tensor, value: Tensor, layout: Any, scale: float, softcap: float | None
) -> tuple[Any, ...]:
    """Return the arguments from `query` to `BLOCK`, which the three kernels share."""
    _, head_count, query_count, key_dim = query.shape
    _, kv_head_count, key_count, value_dim = value.shape
    return (
        *(query, key, value, *layout.bounds),
        *(*query.stride()[1:3], *key.stride()[1:3], *value.stride()[1:3]),
        *(query_count, key_count, float(scale)),
        *(layout.has_window, float(softcap or 0), head_count, head_count // kv_head_count),
        *(key_dim, _pad_dim(key_dim), value_dim, _pad_dim(value_dim), layout.block_size),
    )


def _pad_dim(dim: int) -> int:
    """`tl.dot` needs a power of 2, and at least 16."""
    return max(16, round_up_to_power_of_2(dim))
