"""Decoding attention that also stores the new key and value. `kernels.paged_attention` describes the layout.

One program handles the query heads of one KV head of one row. In a small batch, several programs split a
row's pages, and a second kernel merges their results.
"""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

# Enough programs to occupy a large GPU.
_MIN_PROGRAM_COUNT = 256
_MAX_SPLIT_COUNT = 16
# `tl.dot` requires at least this size in each dimension.
_MIN_BLOCK_SIZE = 16
_SHARED_MEMORY_BYTES = 2**16


@triton.jit
def _apply_softcap(logits, softcap):
    return softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)


@triton.jit(do_not_specialize=["split_count"])
def _attend_pages(
    query_ptr,
    key_ptr,
    value_ptr,
    addresses_ptr,
    page_ids_ptr,
    positions_ptr,
    window_starts_ptr,
    sinks_ptr,
    output_ptr,
    log_normalizers_ptr,
    query_row_stride,
    query_head_stride,
    key_row_stride,
    key_head_stride,
    value_row_stride,
    value_head_stride,
    table_stride,
    split_count,
    scale,
    softcap,
    KV_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    IS_SPLIT: tl.constexpr,
):
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, page_offsets = tl.arange(0, GROUP_BLOCK), tl.arange(0, PAGE_SIZE)
    key_dims, value_dims = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    head_mask, key_mask, value_mask = members < GROUP_SIZE, key_dims < KEY_DIM, value_dims < VALUE_DIM
    heads = kv_head * GROUP_SIZE + members
    key_cache_ptr = tl.multiple_of(tl.load(addresses_ptr).to(key_ptr.dtype), 16)
    value_cache_ptr = tl.multiple_of(tl.load(addresses_ptr + 1).to(value_ptr.dtype), 16)
    page_ids_ptr += row * table_stride
    position = tl.load(positions_ptr + row).to(tl.int32)
    window_start = tl.load(window_starts_ptr + row).to(tl.int32) if HAS_WINDOW else 0

    query_offsets = row * query_row_stride + heads[:, None] * query_head_stride + key_dims[None, :]
    query = tl.load(query_ptr + query_offsets, head_mask[:, None] & key_mask[None, :], 0.0)
    key = tl.load(key_ptr + row * key_row_stride + kv_head * key_head_stride + key_dims, key_mask, 0.0)
    value_offsets = row * value_row_stride + kv_head * value_head_stride + value_dims
    value = tl.load(value_ptr + value_offsets, value_mask, 0.0)

    # The online softmax starts from the new token and the sink, which count only in the first split.
    max_logits = tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1) * scale
    if HAS_SOFTCAP:
        max_logits = _apply_softcap(max_logits, softcap)
    new_weights = tl.where(split == 0, 1.0, 0.0) + tl.zeros((GROUP_BLOCK,), tl.float32)
    normalizers = new_weights
    if HAS_SINKS:
        sinks = tl.load(sinks_ptr + heads, head_mask, 0.0).to(tl.float32)
        new_logits, max_logits = max_logits, tl.maximum(max_logits, sinks)
        sink_weights = new_weights * tl.exp(sinks - max_logits)
        new_weights = new_weights * tl.exp(new_logits - max_logits)
        normalizers = new_weights + sink_weights
    output = new_weights[:, None] * value.to(tl.float32)[None, :]

    first_page, stop_page = window_start // PAGE_SIZE, tl.cdiv(position, PAGE_SIZE)
    for page_index in range(first_page + split, stop_page, split_count):
        block = tl.load(page_ids_ptr + page_index) * KV_HEAD_COUNT + kv_head
        key_offsets = key_dims[:, None] * PAGE_SIZE + page_offsets[None, :]
        keys = tl.load(key_cache_ptr + block * (KEY_DIM * PAGE_SIZE) + key_offsets, key_mask[:, None], 0.0)
        logits = tl.dot(query, keys, input_precision="ieee") * scale
        if HAS_SOFTCAP:
            logits = _apply_softcap(logits, softcap)
        key_positions = page_index * PAGE_SIZE + page_offsets
        is_visible = (key_positions >= window_start) & (key_positions < position)
        logits = tl.where(is_visible[None, :], logits, float("-inf"))
        new_max_logits = tl.maximum(max_logits, tl.max(logits, 1))
        weights, rescale = tl.exp(logits - new_max_logits[:, None]), tl.exp(max_logits - new_max_logits)
        tile_offsets = page_offsets[:, None] * VALUE_DIM + value_dims[None, :]
        values = tl.load(
            value_cache_ptr + block * (PAGE_SIZE * VALUE_DIM) + tile_offsets, value_mask[None, :], 0.0
        )
        output = tl.dot(weights.to(values.dtype), values, output * rescale[:, None], input_precision="ieee")
        normalizers = normalizers * rescale + tl.sum(weights, 1)
        max_logits = new_max_logits

    if split == 0:
        new_block = tl.load(page_ids_ptr + position // PAGE_SIZE) * KV_HEAD_COUNT + kv_head
        offset = position % PAGE_SIZE
        tl.store(key_cache_ptr + (new_block * KEY_DIM + key_dims) * PAGE_SIZE + offset, key, key_mask)
        tl.store(
            value_cache_ptr + (new_block * PAGE_SIZE + offset) * VALUE_DIM + value_dims, value, value_mask
        )

    output_rows = (row * KV_HEAD_COUNT * GROUP_SIZE + heads) * split_count + split
    if IS_SPLIT:
        normalizers = tl.maximum(normalizers, 1e-30)  # A split may have no visible key.
        tl.store(log_normalizers_ptr + output_rows, max_logits + tl.log(normalizers), head_mask)
    tl.store(
        output_ptr + output_rows[:, None] * VALUE_DIM + value_dims[None, :],
        output / normalizers[:, None],
        head_mask[:, None] & value_mask[None, :],
    )


@triton.jit(do_not_specialize=["split_count"])
def _merge_splits(
    split_outputs_ptr,
    log_normalizers_ptr,
    output_ptr,
    split_count,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
):
    query_index = tl.program_id(0)
    splits, dims = tl.arange(0, SPLIT_BLOCK), tl.arange(0, VALUE_BLOCK)
    rows, split_mask, dim_mask = query_index * split_count + splits, splits < split_count, dims < VALUE_DIM
    log_normalizers = tl.load(log_normalizers_ptr + rows, split_mask, float("-inf"))
    weights = tl.exp(log_normalizers - tl.max(log_normalizers, 0))
    outputs = tl.load(
        split_outputs_ptr + rows[:, None] * VALUE_DIM + dims[None, :],
        split_mask[:, None] & dim_mask[None, :],
        0.0,
    )
    output = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output_ptr + query_index * VALUE_DIM + dims, output, dim_mask)


def launch_paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    page_ids: Tensor,
    positions: Tensor,
    window_starts: Tensor | None,
    page_size: int,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`addresses` holds the addresses of the key pages and the value pages."""
    query, key, value = (part if part.stride(2) == 1 else part.contiguous() for part in (query, key, value))
    (batch_size, head_count, key_dim), (_, kv_head_count, value_dim) = query.shape, value.shape
    group_size = head_count // kv_head_count
    group_block, key_block, value_block = (
        max(triton.next_power_of_2(size), _MIN_BLOCK_SIZE) for size in (group_size, key_dim, value_dim)
    )
    split_count = min(triton.cdiv(_MIN_PROGRAM_COUNT, batch_size * kv_head_count), _MAX_SPLIT_COUNT)
    output = split_outputs = log_normalizers = query.new_empty(batch_size, head_count, value_dim)
    if split_count > 1:
        split_outputs = query.new_empty(batch_size, head_count, split_count, value_dim, dtype=torch.float32)
        log_normalizers = split_outputs.new_empty(batch_size, head_count, split_count)
    page_bytes = (key_block + value_block) * page_size * key.element_size()
    _attend_pages[batch_size, kv_head_count, split_count](
        query,
        key,
        value,
        addresses,
        page_ids,
        positions,
        positions if window_starts is None else window_starts,
        query if sinks is None else sinks,
        split_outputs,
        log_normalizers,
        *query.stride()[:2],
        *key.stride()[:2],
        *value.stride()[:2],
        page_ids.stride(0),
        split_count,
        float(scale),
        float(softcap or 1),
        KV_HEAD_COUNT=kv_head_count,
        GROUP_SIZE=group_size,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        PAGE_SIZE=page_size,
        GROUP_BLOCK=group_block,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        HAS_WINDOW=window_starts is not None,
        HAS_SOFTCAP=bool(softcap),
        HAS_SINKS=sinks is not None,
        IS_SPLIT=split_count > 1,
        num_warps=4,
        num_stages=min(max(_SHARED_MEMORY_BYTES // page_bytes, 1), 5),
    )
    if split_count > 1:
        _merge_splits[(batch_size * head_count,)](
            split_outputs,
            log_normalizers,
            output,
            split_count,
            VALUE_DIM=value_dim,
            VALUE_BLOCK=value_block,
            SPLIT_BLOCK=_MAX_SPLIT_COUNT,
        )
    return output
