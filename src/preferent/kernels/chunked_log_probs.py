"""Log-probs of target tokens, for one chunk of rows at a time, in three products with the vocabulary.

The derivative of a row's log-prob with respect to its logits does not depend on the loss. So the forward pass
overwrites the logits with it, and multiplies it by the weight at once. The backward pass only scales that
result. A frozen weight thus takes two products and saves no logits. A trained weight needs the derivatives
again: the first chunks are saved, and later ones are recomputed in a fourth product.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.common.arithmetic import ceil_div
from preferent.kernels.fast_path import is_on_triton_device, verify_differentiable_op
from preferent.kernels.linear import add_product, compute_linear
from preferent.kernels.projection import get_dense_grad

_CHUNK_BYTES = 2**27
# On CUDA, a chunk takes this fraction of the device's memory instead, up to a limit.
_CUDA_CHUNK_FRACTION, _MAX_CUDA_CHUNK_BYTES = 1 / 64, 2**30
_MAX_SAVED_CHUNKS = 4
# Other row counts select a slow matmul kernel.
_ROW_ALIGNMENT = 16


class LogitTransform(NamedTuple):
    """Multiplies raw logits by `scale`, soft-caps them at `softcap` if any, and divides by `temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def apply(self, raw_logits: Tensor) -> Tensor:
        """Return fp32 logits. It is differentiable."""
        logits = raw_logits.float()
        if self.softcap:
            return (logits * (self.scale / self.softcap)).tanh() * (self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def apply_in_place(self, raw_logits: Tensor) -> Tensor:
        """Like `apply`, but it may overwrite `raw_logits`."""
        logits = raw_logits.float()
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)


def compute_reference_log_probs(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    row_indices: Tensor,
    targets: Tensor,
    transform: LogitTransform,
) -> Tensor:
    logits = transform.apply(F.linear(hidden_states, weight, bias))
    return logits.log_softmax(-1)[row_indices, targets]


def compute_chunked_log_probs(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    row_indices: Tensor,
    targets: Tensor,
    transform: LogitTransform,
) -> Tensor:
    """Return the fp32 log-prob of each token `targets[i]`, predicted from `hidden_states[row_indices[i]]`.

    `hidden_states` is (num_rows, hidden_size), `weight` is (vocab_size, hidden_size), and `row_indices`,
    `targets` and the result are (num_targets,). If `weight.grad` exists, the backward pass adds to it.
    """
    target_count = len(targets)
    padding = (0, -target_count % _ROW_ALIGNMENT)
    hidden_states, targets = (
        hidden_states.index_select(0, F.pad(row_indices, padding)),
        F.pad(targets, padding),
    )
    if torch.is_grad_enabled():
        return ChunkedLogProbs.apply(hidden_states, weight, bias, targets, transform)[:target_count]
    log_probs = [
        _compute_chunk(hidden_states[rows], weight, bias, targets[rows], transform, False)[0]
        for rows in _split_rows(hidden_states, weight)
    ]
    return torch.cat(log_probs)[:target_count]


class ChunkedLogProbs(torch.autograd.Function):
    """Each row has one target. The derivatives are those of the negative log-prob."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
    ) -> Tensor:
        is_head_trained = any(ctx.needs_input_grad[1:3])
        hidden_derivatives = torch.empty_like(hidden_states) if ctx.needs_input_grad[0] else None
        log_probs: list[Tensor] = []
        saved_derivatives: list[Tensor | None] = []
        ctx.chunks, ctx.transform = _split_rows(hidden_states, weight), transform
        for index, rows in enumerate(ctx.chunks):
            values, derivatives = _compute_chunk(
                hidden_states[rows], weight, bias, targets[rows], transform, True
            )
            log_probs.append(values)
            if hidden_derivatives is not None:
                add_product(hidden_derivatives[rows], derivatives, weight, False)
            saved_derivatives.append(derivatives if is_head_trained and index < _MAX_SAVED_CHUNKS else None)
            del derivatives
        ctx.save_for_backward(hidden_states, weight, bias, targets, hidden_derivatives, *saved_derivatives)
        return torch.cat(log_probs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states, weight, bias, targets, hidden_derivatives, *saved_derivatives = ctx.saved_tensors
        needs_hidden_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3]
        transform, dtype = ctx.transform, hidden_states.dtype
        row_scales = grad_output[:, None] * (-transform.scale / transform.temperature)
        grad_hidden = (hidden_derivatives * row_scales).to(dtype) if needs_hidden_grad else None
        if not needs_weight_grad and not needs_bias_grad:
            return grad_hidden, None, None, None, None

        # Accumulating into an existing gradient saves a second (vocab_size, hidden_size) matrix.
        existing_grad = get_dense_grad(weight)
        grad_weight = (
            torch.zeros_like(weight) if needs_weight_grad and existing_grad is None else existing_grad
        )
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if needs_bias_grad else None
        scaled_hidden = (hidden_states * row_scales).to(dtype)
        for rows, derivatives in zip(ctx.chunks, saved_derivatives, strict=True):
            if derivatives is None:
                _, derivatives = _compute_chunk(
                    hidden_states[rows], weight, bias, targets[rows], transform, True
                )
            if grad_weight is not None:
                add_product(grad_weight, derivatives.T, scaled_hidden[rows], True)
            if grad_bias is not None:
                grad_bias += row_scales[rows, 0].to(dtype) @ derivatives
        return grad_hidden, grad_weight if existing_grad is None else None, grad_bias, None, None


def _split_rows(hidden_states: Tensor, weight: Tensor) -> list[slice]:
    """Return chunks of nearly equal size. They depend on the shapes and the device, not on free memory."""
    chunk_bytes = _CHUNK_BYTES
    if hidden_states.is_cuda:
        device_bytes = torch.cuda.get_device_properties(hidden_states.device).total_memory
        chunk_bytes = min(int(device_bytes * _CUDA_CHUNK_FRACTION), _MAX_CUDA_CHUNK_BYTES)
    row_count = len(hidden_states)
    chunk_count = ceil_div(row_count * len(weight) * weight.itemsize, chunk_bytes) or 1
    chunk_size = max(1, ceil_div(row_count, chunk_count * _ROW_ALIGNMENT)) * _ROW_ALIGNMENT
    return [slice(start, start + chunk_size) for start in range(0, row_count or 1, chunk_size)]


def _compute_chunk(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    with_derivatives: bool,
) -> tuple[Tensor, Tensor]:
    """Return the log-probs (num_rows,), and a (num_rows, vocab_size) buffer with any derivatives."""
    logits = compute_linear(hidden_states, weight, bias)
    uses_triton = is_on_triton_device(logits) and _verify_kernel(
        logits.device, logits.dtype, len(weight), transform, with_derivatives
    )
    reduce_logits = _reduce_in_triton if uses_triton else _reduce_in_torch
    return reduce_logits(logits, targets, transform, with_derivatives), logits


def _reduce_in_torch(
    raw_logits: Tensor, targets: Tensor, transform: LogitTransform, with_derivatives: bool
) -> Tensor:
    """Return the log-probs, and overwrite `raw_logits`. The derivatives omit `scale / temperature`."""
    _, softcap, temperature = transform
    log_probs = raw_logits.new_empty(len(targets), dtype=torch.float32)
    # The fp32 temporaries of a block fit a CPU's cache, or at least take little memory.
    block_size = ceil_div(2**20 if raw_logits.is_cpu else 2**25, raw_logits.shape[1])
    for block, block_targets, block_log_probs in zip(
        *(tensor.split(block_size) for tensor in (raw_logits, targets[:, None], log_probs[:, None])),
        strict=True,
    ):
        logits = transform.apply_in_place(block)
        all_log_probs = logits.log_softmax(-1)
        torch.gather(all_log_probs, 1, block_targets, out=block_log_probs)
        if with_derivatives:
            slopes = 1 - (logits * (temperature / softcap)) ** 2 if softcap else None
            torch.exp(all_log_probs, out=logits).scatter_(1, block_targets, block_log_probs.expm1())
            block.copy_(logits if slopes is None else logits.mul_(slopes))
    return log_probs


def _reduce_in_triton(
    raw_logits: Tensor, targets: Tensor, transform: LogitTransform, with_derivatives: bool
) -> Tensor:
    from preferent.kernels.triton_kernels import log_probs

    scale, softcap, temperature = transform
    cap = softcap and softcap / temperature
    return log_probs.reduce_logits(raw_logits, targets, scale / temperature, cap, with_derivatives)


@cache
def _verify_kernel(
    device: torch.device,
    dtype: torch.dtype,
    vocab_size: int,
    transform: LogitTransform,
    with_derivatives: bool,
) -> bool:
    def run_reduction(reduce_logits: Any, logits: Tensor) -> list[Tensor]:
        targets = torch.arange(2, device=device) * (vocab_size - 1)
        log_probs = reduce_logits(logits, targets, transform, with_derivatives)
        return [log_probs, logits] if with_derivatives else [log_probs]

    fast_op, plain_op = (partial(run_reduction, op) for op in (_reduce_in_triton, _reduce_in_torch))
    return verify_differentiable_op(
        "the log-softmax", fast_op, plain_op, [(2, vocab_size)], device, dtype, with_gradients=False
    )
