"""The log-softmax of each row of logits at one target, and its derivative, in one launch."""

# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from preferent.kernels.triton_kernels import round_up_to_power_of_2

_MAX_BLOCK_SIZE = 4096
_WARP_COUNT = 8


@triton.jit
def _transform_logits(raw_logits, multiplier, cap, HAS_CAP: tl.constexpr):
    logits = raw_logits.to(tl.float32) * multiplier
    if HAS_CAP:
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
    return logits


@triton.jit
def _log_probs_kernel(
    raw_logits,
    targets,
    log_probs,
    multiplier,
    cap,
    HAS_CAP: tl.constexpr,
    STORES_DERIVATIVE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    row_pointer = raw_logits + row * VOCAB_SIZE
    target = tl.load(targets + row).to(tl.int32)
    target_logit = _transform_logits(tl.load(row_pointer + target), multiplier, cap, HAS_CAP)

    maximum = tl.full((), -1e30, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        columns = start + tl.arange(0, BLOCK_SIZE)
        block = tl.load(row_pointer + columns, columns < VOCAB_SIZE, 0.0)
        logits = _transform_logits(block, multiplier, cap, HAS_CAP)
        logits = tl.where(columns < VOCAB_SIZE, logits, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(logits, 0))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(logits - new_maximum), 0)
        maximum = new_maximum
    log_total = tl.log(total)
    tl.store(log_probs + row, (target_logit - maximum) - log_total)

    if STORES_DERIVATIVE:
        tl.debug_barrier()  # Every thread must have read the target's logit before it is overwritten.
        for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
            columns = start + tl.arange(0, BLOCK_SIZE)
            block = tl.load(row_pointer + columns, columns < VOCAB_SIZE, 0.0)
            logits = _transform_logits(block, multiplier, cap, HAS_CAP)
            derivative = tl.exp((logits - maximum) - log_total) - tl.where(columns == target, 1.0, 0.0)
            if HAS_CAP:
                derivative *= 1 - (logits / cap) * (logits / cap)
            tl.store(row_pointer + columns, derivative, columns < VOCAB_SIZE)


def reduce_logits(
    raw_logits: Tensor, targets: Tensor, multiplier: float, cap: float | None, stores_derivative: bool
) -> Tensor:
    row_count, vocab_size = raw_logits.shape
    log_probs = raw_logits.new_empty(row_count, dtype=torch.float32)
    block_size = min(_MAX_BLOCK_SIZE, round_up_to_power_of_2(vocab_size))
    _log_probs_kernel[(row_count,)](
        raw_logits,
        targets,
        log_probs,
        float(multiplier),
        float(cap or 0),
        bool(cap),
        stores_derivative,
        vocab_size,
        block_size,
        num_warps=_WARP_COUNT,
    )
    return log_probs
