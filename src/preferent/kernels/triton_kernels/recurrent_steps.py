"""One decoding step of a linear attention state or a convolution state, read and written once in place."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from preferent.common.arithmetic import ceil_div
from preferent.kernels.triton_kernels import round_up_to_power_of_2

_VALUE_BLOCK_SIZE, _CHANNEL_BLOCK_SIZE = 32, 512


@triton.jit
def _step_scan_kernel(
    query,
    key,
    value,
    log_decay,
    step_size,
    states,
    rows,
    output,
    query_stride,
    key_stride,
    value_stride,
    eps,
    IS_DELTA_RULE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_BLOCK_SIZE: tl.constexpr,
):
    token, head = tl.program_id(0), tl.program_id(1)
    key_indices = tl.arange(0, PADDED_KEY_DIM)[:, None]
    value_indices = tl.program_id(2) * VALUE_BLOCK_SIZE + tl.arange(0, VALUE_BLOCK_SIZE)[None, :]
    key_mask, value_mask = key_indices < KEY_DIM, value_indices < VALUE_DIM
    key_offsets = head // GROUP_SIZE * KEY_DIM + key_indices
    queries = tl.load(query + token * query_stride + key_offsets, key_mask, 0.0).to(tl.float32)
    keys = tl.load(key + token * key_stride + key_offsets, key_mask, 0.0).to(tl.float32)
    value_offsets = head * VALUE_DIM + value_indices
    update = tl.load(value + token * value_stride + value_offsets, value_mask, 0.0).to(tl.float32)

    state_index = tl.load(rows + token).to(tl.int64) * HEAD_COUNT + head
    state_pointers = states + (state_index * KEY_DIM + key_indices) * VALUE_DIM + value_indices
    state = tl.load(state_pointers, key_mask & value_mask, 0.0)
    state *= tl.exp(tl.load(log_decay + token * HEAD_COUNT + head).to(tl.float32))
    if IS_DELTA_RULE:
        queries *= tl.rsqrt((tl.sum(queries * queries) + eps) * KEY_DIM)
        keys *= tl.rsqrt(tl.sum(keys * keys) + eps)
        update -= tl.sum(state * keys, 0)[None, :]
    state += keys * (update * tl.load(step_size + token * HEAD_COUNT + head).to(tl.float32))
    tl.store(state_pointers, state, key_mask & value_mask)
    output_pointers = output + token * HEAD_COUNT * VALUE_DIM + value_offsets
    tl.store(output_pointers, tl.sum(state * queries, 0)[None, :], value_mask)


@triton.jit
def _step_convolution_kernel(
    inputs,
    weight,
    bias,
    states,
    rows,
    output,
    CHANNEL_COUNT: tl.constexpr,
    HISTORY_LENGTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    token, channels = tl.program_id(0), tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = channels < CHANNEL_COUNT
    state_pointers = states + tl.load(rows + token).to(tl.int64) * HISTORY_LENGTH * CHANNEL_COUNT + channels
    weight_pointers = weight + channels * (HISTORY_LENGTH + 1)
    newer = tl.load(inputs + token * CHANNEL_COUNT + channels, mask, 0.0).to(tl.float32)
    total = newer * tl.load(weight_pointers + HISTORY_LENGTH, mask, 0.0).to(tl.float32)
    for age in tl.static_range(HISTORY_LENGTH):
        index = HISTORY_LENGTH - 1 - age
        older = tl.load(state_pointers + index * CHANNEL_COUNT, mask, 0.0)
        tl.debug_barrier()  # The load and the store of one element may be assigned to different threads.
        tl.store(state_pointers + index * CHANNEL_COUNT, newer, mask)
        total += older * tl.load(weight_pointers + index, mask, 0.0).to(tl.float32)
        newer = older
    if bias is not None:
        total += tl.load(bias + channels, mask, 0.0).to(tl.float32)
    tl.store(output + token * CHANNEL_COUNT + channels, total, mask)


def step_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    step_size: Tensor,
    is_delta_rule: bool,
    states: Tensor,
    rows: Tensor,
    eps: float,
) -> Tensor:
    """The arguments are those of `scan_step.ScanStepper`. `eps` is that of the L2 normalization."""
    token_count, head_count, value_dim = value.shape
    _, key_head_count, key_dim = key.shape
    # These are usually column ranges of one projection, so only their token stride is arbitrary.
    heads = [tensor if tensor[0].is_contiguous() else tensor.contiguous() for tensor in (query, key, value)]
    output = value.new_empty(value.shape, dtype=value.dtype if is_delta_rule else torch.float32)
    _step_scan_kernel[token_count, head_count, ceil_div(value_dim, _VALUE_BLOCK_SIZE)](
        *heads,
        log_decay.contiguous(),
        step_size.contiguous(),
        states,
        rows.contiguous(),
        output,
        *(tensor.stride(0) for tensor in heads),
        eps,
        IS_DELTA_RULE=is_delta_rule,
        HEAD_COUNT=head_count,
        GROUP_SIZE=head_count // key_head_count,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        PADDED_KEY_DIM=round_up_to_power_of_2(key_dim),
        VALUE_BLOCK_SIZE=_VALUE_BLOCK_SIZE,
    )
    return output


def step_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, rows: Tensor
) -> Tensor:
    token_count, channel_count = inputs.shape
    output = inputs.new_empty(inputs.shape)
    _step_convolution_kernel[token_count, ceil_div(channel_count, _CHANNEL_BLOCK_SIZE)](
        inputs.contiguous(),
        weight.contiguous(),
        bias,
        states,
        rows.contiguous(),
        output,
        CHANNEL_COUNT=channel_count,
        HISTORY_LENGTH=states.shape[1],
        BLOCK_SIZE=_CHANNEL_BLOCK_SIZE,
    )
    return output
