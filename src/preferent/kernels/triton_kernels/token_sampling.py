"""Samples a token, with its log-prob and the entropy, in one pass over the logits.

The first kernel reduces each block of the vocabulary. The second selects a block, and then a token in it.
"""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCKS_PER_PROGRAM = 16


@triton.jit
def _load_logits(logits_ptr, token_ids, vocab_size, temperature):
    """Masked tokens get a finite logit, so that their terms are 0 and never NaN."""
    logits = tl.load(logits_ptr + token_ids, token_ids < vocab_size, float("-inf")).to(tl.float32)
    logits = logits / temperature
    return tl.where(logits < -1e30, -1e30, logits)


@triton.jit
def _reduce_blocks(
    logits_ptr,
    statistics_ptr,
    row_stride,
    vocab_size,
    temperature,
    BLOCK_SIZE: tl.constexpr,
    PADDED_BLOCK_COUNT: tl.constexpr,
    BLOCKS_PER_PROGRAM: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)
    token_ids = blocks[:, None] * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    logits = _load_logits(logits_ptr + row * row_stride, token_ids, vocab_size, temperature)
    max_logits = tl.max(logits, 1)
    shifted_logits = logits - max_logits[:, None]
    weights = tl.exp(shifted_logits)
    statistics_ptr += row * 3 * PADDED_BLOCK_COUNT + blocks
    tl.store(statistics_ptr, max_logits)
    tl.store(statistics_ptr + PADDED_BLOCK_COUNT, tl.sum(weights, 1))
    tl.store(statistics_ptr + 2 * PADDED_BLOCK_COUNT, tl.sum(weights * shifted_logits, 1))


@triton.jit
def _select_index(logits, weights, uniform_sample, SIZE: tl.constexpr, IS_GREEDY: tl.constexpr):
    """Return the first maximum of `logits`, or invert the CDF of `weights`. NaN gives index 0."""
    is_candidate = logits == tl.max(logits, 0)
    if not IS_GREEDY:
        # A parallel scan is not exactly monotonic, so zero weights are excluded explicitly.
        cumulative_weights = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
        threshold = (1 - uniform_sample) * tl.max(cumulative_weights, 0)
        is_candidate = tl.where(uniform_sample < 0, is_candidate, cumulative_weights >= threshold)
    return tl.min(tl.where(is_candidate, tl.arange(0, SIZE), SIZE), 0) % SIZE


@triton.jit
def _select_tokens(
    logits_ptr,
    statistics_ptr,
    uniform_samples_ptr,
    tokens_ptr,
    log_probs_ptr,
    entropies_ptr,
    row_stride,
    vocab_size,
    temperature,
    BLOCK_SIZE: tl.constexpr,
    PADDED_BLOCK_COUNT: tl.constexpr,
    IS_GREEDY: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, PADDED_BLOCK_COUNT)
    block_mask = blocks * BLOCK_SIZE < vocab_size
    statistics_ptr += row * 3 * PADDED_BLOCK_COUNT + blocks
    block_maxima = tl.load(statistics_ptr, block_mask, -1e30)
    block_sums = tl.load(statistics_ptr + PADDED_BLOCK_COUNT, block_mask, 0.0)
    weighted_sums = tl.load(statistics_ptr + 2 * PADDED_BLOCK_COUNT, block_mask, 0.0)
    max_logit = tl.max(block_maxima, 0)
    shifts = block_maxima - max_logit
    rescale = tl.exp(shifts)
    block_weights = block_sums * rescale
    normalizer = tl.sum(block_weights, 0)
    mean_logit = tl.sum(weighted_sums * rescale + block_weights * shifts, 0) / normalizer
    tl.store(entropies_ptr + row, tl.log(normalizer) - mean_logit)

    block_sample, token_sample = (
        tl.load(uniform_samples_ptr + 2 * row),
        tl.load(uniform_samples_ptr + 2 * row + 1),
    )
    block = _select_index(block_maxima, block_weights, block_sample, PADDED_BLOCK_COUNT, IS_GREEDY)
    offsets = tl.arange(0, BLOCK_SIZE)
    logits = _load_logits(
        logits_ptr + row * row_stride, block * BLOCK_SIZE + offsets, vocab_size, temperature
    )
    offset = _select_index(logits, tl.exp(logits - tl.max(logits, 0)), token_sample, BLOCK_SIZE, IS_GREEDY)
    logit = tl.sum(tl.where(offsets == offset, logits, 0.0), 0)
    tl.store(tokens_ptr + row, tl.minimum(block * BLOCK_SIZE + offset, vocab_size - 1))
    tl.store(log_probs_ptr + row, logit - max_logit - tl.log(normalizer))


def launch_token_sampling(
    logits: Tensor, uniform_samples: Tensor, temperature: float, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens, log-probs and entropies. A `temperature` of 0 or a negative sample is greedy."""
    logits, (batch_size, vocab_size) = logits if logits.stride(1) == 1 else logits.contiguous(), logits.shape
    program_count = triton.cdiv(vocab_size, block_size * _BLOCKS_PER_PROGRAM)
    padded_block_count = triton.next_power_of_2(program_count) * _BLOCKS_PER_PROGRAM
    statistics = logits.new_empty(batch_size, 3, padded_block_count, dtype=torch.float32)
    tokens = logits.new_empty(batch_size, dtype=torch.long)
    log_probs, entropies = statistics.new_empty(batch_size), statistics.new_empty(batch_size)
    arguments = logits.stride(0), vocab_size, float(temperature or 1), block_size, padded_block_count
    _reduce_blocks[batch_size, program_count](logits, statistics, *arguments, _BLOCKS_PER_PROGRAM)
    _select_tokens[(batch_size,)](
        logits,
        statistics,
        uniform_samples.contiguous(),
        tokens,
        log_probs,
        entropies,
        *arguments,
        temperature == 0,
    )
    return tokens, log_probs, entropies
