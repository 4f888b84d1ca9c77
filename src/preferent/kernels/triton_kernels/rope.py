"""Rotary position embeddings for the queries and the keys of a layer, in one launch."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from preferent.kernels.triton_kernels import round_up_to_power_of_2


@triton.jit
def _rotate_heads(
    source,
    target,
    head_stride,
    first_cos,
    second_cos,
    first_sin,
    second_sin,
    HEAD_COUNT: tl.constexpr,
    PADDED_HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REMAINDER: tl.constexpr,
):
    """Rotate one token. The dimensions after the first `2 * HALF` are copied."""
    heads = tl.arange(0, PADDED_HEAD_COUNT)[:, None]
    sources = source + heads.to(tl.int64) * head_stride
    targets = target + heads * HEAD_DIM
    columns = tl.arange(0, PADDED_HALF)[None, :]
    mask = (heads < HEAD_COUNT) & (columns < HALF)
    first = tl.load(sources + columns, mask).to(tl.float32)
    second = tl.load(sources + HALF + columns, mask).to(tl.float32)
    tl.store(targets + columns, first * first_cos - second * first_sin, mask)
    tl.store(targets + HALF + columns, second * second_cos + first * second_sin, mask)
    if PADDED_REMAINDER > 0:
        copied_columns = 2 * HALF + tl.arange(0, PADDED_REMAINDER)[None, :]
        copied_mask = (heads < HEAD_COUNT) & (copied_columns < HEAD_DIM)
        tl.store(targets + copied_columns, tl.load(sources + copied_columns, copied_mask), copied_mask)


@triton.jit
def _rotate_kernel(
    query,
    key,
    rotated_query,
    rotated_key,
    cos,
    sin,
    query_batch_stride,
    query_head_stride,
    query_token_stride,
    key_batch_stride,
    key_head_stride,
    key_token_stride,
    angle_batch_stride,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PADDED_QUERY_HEADS: tl.constexpr,
    PADDED_KEY_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REMAINDER: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    batch = tl.program_id(1).to(tl.int64)
    row = batch * tl.num_programs(0) + token
    columns = tl.arange(0, PADDED_HALF)[None, :]
    offsets = batch * angle_batch_stride + token * (2 * HALF) + columns
    first_cos = tl.load(cos + offsets, columns < HALF).to(tl.float32)
    second_cos = tl.load(cos + HALF + offsets, columns < HALF).to(tl.float32)
    if IS_TRANSPOSED:
        first_sin = -tl.load(sin + HALF + offsets, columns < HALF).to(tl.float32)
        second_sin = -tl.load(sin + offsets, columns < HALF).to(tl.float32)
    else:
        first_sin = tl.load(sin + offsets, columns < HALF).to(tl.float32)
        second_sin = tl.load(sin + HALF + offsets, columns < HALF).to(tl.float32)
    # fmt: off
    _rotate_heads(
        query + batch * query_batch_stride + token * query_token_stride,
        rotated_query + row * (QUERY_HEADS * HEAD_DIM),
        query_head_stride, first_cos, second_cos, first_sin, second_sin,
        QUERY_HEADS, PADDED_QUERY_HEADS, HEAD_DIM, HALF, PADDED_HALF, PADDED_REMAINDER,
    )
    if KEY_HEADS > 0:
        _rotate_heads(
            key + batch * key_batch_stride + token * key_token_stride,
            rotated_key + row * (KEY_HEADS * HEAD_DIM),
            key_head_stride, first_cos, second_cos, first_sin, second_sin,
            KEY_HEADS, PADDED_KEY_HEADS, HEAD_DIM, HALF, PADDED_HALF, PADDED_REMAINDER,
        )
    # fmt: on


def rotate(tensors: Sequence[Tensor], cos: Tensor, sin: Tensor, is_transposed: bool) -> tuple[Tensor, ...]:
    """The outputs store each token's heads consecutively, as attention and the projections read them."""
    tensors = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in tensors]
    query, key = tensors[0], tensors[-1]
    batch_size, query_heads, token_count, head_dim = query.shape
    key_heads = key.shape[1] if len(tensors) == 2 else 0
    outputs = []
    for tensor in tensors:
        token_stride = tensor.shape[1] * head_dim
        strides = (token_count * token_stride, head_dim, token_stride, 1)
        outputs.append(tensor.new_empty_strided(tensor.shape, strides))
    angle_batch_size, _, rotary_dim = cos.shape
    # fmt: off
    _rotate_kernel[token_count, batch_size](
        query, key, outputs[0], outputs[-1], cos.contiguous(), sin.contiguous(),
        *query.stride()[:3], *key.stride()[:3], token_count * rotary_dim if angle_batch_size > 1 else 0,
        query_heads, key_heads, round_up_to_power_of_2(query_heads), round_up_to_power_of_2(key_heads),
        head_dim, rotary_dim // 2, round_up_to_power_of_2(rotary_dim // 2),
        round_up_to_power_of_2(head_dim - rotary_dim), is_transposed, num_warps=2,
    )
    # fmt: on
    return tuple(outputs)
