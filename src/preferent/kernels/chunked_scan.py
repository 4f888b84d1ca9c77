"""The chunked form of gated linear attention on a prefix tree, with its backward pass, on any device.

For a chunk with the entry state `S`, queries `Q`, keys `K` and values `V`, and `*` elementwise:

    U = V                                                for Mamba2
    U = (I + tril(K K' * W, -1))^-1 (V - a * K S)        for the delta rule
    outputs = a * Q S + (Q K' * W) U
    exit state = a[-1] * S + K' (W[-1] * U)

`a[i]` is the decay from the entry up to token `i`. `W[i, j]` is token `j`'s step size times the decay from
`j` to `i`. Only the states are sequential: each level of chunks starts from the exit states of its parents,
and in the backward pass the gradients of all children add up in their parent's state.
"""

from collections.abc import Iterator
from math import exp
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.tree_layout import ChunkLevel, ChunkSchedule, TreeLayout

L2_NORM_EPS = 1e-6
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 32, 64
# A smaller decay is rounded to zero, since products with it would be denormal numbers, which are slow.
_MIN_LOG_DECAY = -30.0


def compute_chunked_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    step_size: Tensor,
    is_delta_rule: bool,
    layout: TreeLayout,
    initial_states: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Like `linear_attention.compute_tree_scan`, with one query head and key head for each value head."""
    chunk_size = _CPU_CHUNK_SIZE if value.is_cpu else _ACCELERATOR_CHUNK_SIZE
    schedule = layout.get_chunk_schedule(chunk_size)
    # Padding has no decay and no step, so it leaves the state as it is.
    gates = torch.stack([log_decay.float(), step_size.float()], -1)
    gates = _gather_chunks(gates, schedule) * schedule.token_mask.view(-1, 1, chunk_size, 1)
    log_decays, step_sizes = gates.split(1, -1)
    is_causal = gates.new_ones(chunk_size, chunk_size).tril()
    # Summing only the decays between two tokens avoids the cancellation in a difference of cumulative sums.
    pair_weights = compute_decay((log_decays * is_causal.tril(-1)).cumsum(2)) * (step_sizes.mT * is_causal)
    entry_decays = compute_decay(log_decays.cumsum(2))
    return ChunkedScanFunction.apply(
        query, key, value, entry_decays, pair_weights, is_delta_rule, schedule, initial_states
    )


def compute_decay(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay, _MIN_LOG_DECAY, -torch.inf).exp()


class ChunkedScanFunction(torch.autograd.Function):
    """Chunked tensors are (num_chunks, num_heads, chunk_size, ...), in fp32.

    Compared with autograd, this saves half as much and accumulates inside the matrix products.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        entry_decays: Tensor,
        pair_weights: Tensor,
        is_delta_rule: bool,
        schedule: ChunkSchedule,
        states: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        queries, keys, updates = (_gather_chunks(tensor, schedule) for tensor in (query, key, value))
        query_factors = key_factors = key_products = inverses = None
        if is_delta_rule:
            query_factors, key_factors = _normalize(queries, keys.shape[3] ** -0.5), _normalize(keys, 1.0)
            key_products, identity = keys @ keys.mT, torch.eye(keys.shape[2], device=keys.device)
            inverses = torch.linalg.solve_triangular(
                key_products * pair_weights, identity, upper=False, unitriangular=True
            )
            inverses = F.hardshrink(inverses, exp(_MIN_LOG_DECAY))
        outputs, entry_states = torch.zeros_like(updates), []
        final_states = [keys.new_empty(0, keys.shape[1], keys.shape[3], updates.shape[3])]
        for level, chunks, parent_chunks in _iterate_levels(schedule):
            if states is not None:
                if level.parent_indices is not None:
                    states = states.index_select(0, level.parent_indices)
                states = states[: chunks.stop - chunks.start]
                torch.mul(queries[chunks] @ states, entry_decays[chunks], out=outputs[chunks])
            if inverses is not None:
                if states is not None:
                    updates[chunks].addcmul_(keys[chunks] @ states, entry_decays[chunks], value=-1)
                updates[chunks] = inverses[chunks] @ updates[chunks]
            entry_states.append(states if any(ctx.needs_input_grad) else None)
            weighted_updates = pair_weights[parent_chunks, :, -1, :, None] * updates[parent_chunks]
            if states is None:
                states = keys[parent_chunks].mT @ weighted_updates
            else:
                states = states[: level.state_count] * entry_decays[parent_chunks, :, -1:]
                _add_product(states, keys[parent_chunks].mT, weighted_updates)
            if level.final_indices is not None:
                final_states.append(states.index_select(0, level.final_indices))
        query_products = queries @ keys.mT
        _add_product(outputs, query_products * pair_weights, updates)

        chunk_tensors = queries, keys, updates, entry_decays, pair_weights
        delta_rule_tensors = query_factors, key_factors, key_products, inverses
        ctx.save_for_backward(*chunk_tensors, query_products, *delta_rule_tensors, *entry_states)
        ctx.schedule = schedule
        requested_states = torch.cat(final_states).index_select(0, schedule.final_order)
        ctx.mark_non_differentiable(requested_states)
        return _gather_tokens(outputs, schedule), requested_states

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, updates, entry_decays, pair_weights, *saved_tensors = ctx.saved_tensors
        query_products, query_factors, key_factors, key_products, inverses, *entry_states = saved_tensors
        schedule = ctx.schedule
        grad_outputs = _gather_chunks(grad_output, schedule).mul_(
            schedule.token_mask.view(len(keys), 1, -1, 1)
        )
        # These are the gradients of the updates, until each level solves them for those of its values.
        grad_values = (query_products * pair_weights).mT @ grad_outputs
        grad_queries, grad_keys, grad_decays, grad_weights = map(
            torch.zeros_like, (queries, keys, entry_decays, pair_weights)
        )
        grad_exit_states = None
        levels = list(zip(_iterate_levels(schedule), entry_states, strict=True))
        for index, ((level, chunks, parent_chunks), states) in reversed(list(enumerate(levels))):
            if grad_exit_states is not None:
                exit_weights = pair_weights[parent_chunks, :, -1, :, None]
                grad_weighted = keys[parent_chunks] @ grad_exit_states
                grad_values[parent_chunks].addcmul_(grad_weighted, exit_weights)
                grad_weights[parent_chunks, :, -1] = grad_weighted.mul_(updates[parent_chunks]).sum(-1)
                _add_product(
                    grad_keys[parent_chunks], exit_weights * updates[parent_chunks], grad_exit_states.mT
                )
            reads = [(queries, grad_queries, grad_outputs, 1)]
            if inverses is not None:
                grad_values[chunks] = inverses[chunks].mT @ grad_values[chunks]
                reads.append((keys, grad_keys, grad_values, -1))
            if states is None:
                break

            grad_states = torch.empty_like(states)
            carried_count = 0 if grad_exit_states is None else level.state_count
            grad_states[carried_count:] = 0
            if grad_exit_states is not None:
                torch.mul(
                    grad_exit_states, entry_decays[parent_chunks, :, -1:], out=grad_states[:carried_count]
                )
                grad_decays[parent_chunks, :, -1, 0] = grad_exit_states.mul_(states[:carried_count]).sum(
                    (2, 3)
                )
            for readers, grad_readers, grad_reads, sign in reads:
                grad_scaled = grad_reads[chunks] @ states.mT
                grad_readers[chunks].addcmul_(grad_scaled, entry_decays[chunks], value=sign)
                grad_decays[chunks].add_(grad_scaled.mul_(readers[chunks]).sum(-1, keepdim=True), alpha=sign)
                _add_product(grad_states, readers[chunks].mT, grad_reads[chunks] * entry_decays[chunks], sign)
            if index:
                grad_exit_states = _sum_by_parent(grad_states, level, schedule.levels[index - 1].state_count)

        pairs = [(queries, grad_queries, query_products, grad_outputs @ updates.mT)]
        if inverses is not None:
            pairs.append((keys, grad_keys, key_products, (grad_values @ updates.mT).tril_(-1).neg_()))
        for readers, grad_readers, products, grad_scores in pairs:
            grad_weights.addcmul_(grad_scores, products)
            grad_products = grad_scores.mul_(pair_weights)
            _add_product(grad_readers, grad_products, keys)
            _add_product(grad_keys, grad_products.mT, readers)
        if inverses is not None:
            _backpropagate_normalization(grad_queries, queries, query_factors, keys.shape[3] ** -0.5)
            _backpropagate_normalization(grad_keys, keys, key_factors, 1.0)
        token_grads = (_gather_tokens(grad, schedule) for grad in (grad_queries, grad_keys, grad_values))
        return *token_grads, grad_decays, grad_weights, None, None, None


def _iterate_levels(schedule: ChunkSchedule) -> Iterator[tuple[ChunkLevel, slice, slice]]:
    """Yield each level, the range of its chunks, and the range of those whose exit state is used."""
    start = 0
    for level in schedule.levels:
        stop = start + len(level.offsets) - 1
        yield level, slice(start, stop), slice(start, start + level.state_count)
        start = stop


def _gather_chunks(tensor: Tensor, schedule: ChunkSchedule) -> Tensor:
    """From (num_tokens, num_heads, dim) to a new fp32 tensor (num_chunks, num_heads, chunk_size, dim)."""
    slots = tensor.index_select(0, schedule.token_indices).unflatten(0, (schedule.chunk_count, -1))
    return slots.transpose(1, 2).to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _gather_tokens(chunks: Tensor, schedule: ChunkSchedule) -> Tensor:
    return chunks.transpose(1, 2).flatten(0, 1).index_select(0, schedule.slot_indices)


def _normalize(vectors: Tensor, norm: float) -> Tensor:
    """Scale `vectors` to the L2 norm `norm` in place, and return the factors."""
    factors = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square_().add_(L2_NORM_EPS).rsqrt_()
    vectors.mul_(factors.mul_(norm))
    return factors


def _backpropagate_normalization(grad: Tensor, normalized: Tensor, factors: Tensor, norm: float) -> None:
    projections = (grad * normalized).sum(-1, keepdim=True)
    grad.addcmul_(normalized, projections, value=-(norm**-2)).mul_(factors)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: int = 1) -> None:
    """Add `scale * left @ right` in place. `total` is contiguous."""
    total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1), alpha=scale)


def _sum_by_parent(grad_states: Tensor, level: ChunkLevel, parent_count: int) -> Tensor:
    if level.parent_indices is None:
        missing_count = parent_count - len(grad_states)
        return F.pad(grad_states, (0,) * 7 + (missing_count,)) if missing_count else grad_states
    # Unlike `index_add`, a product with the adjacency matrix is deterministic on CUDA.
    is_child = torch.arange(parent_count, device=grad_states.device)[:, None] == level.parent_indices
    return torch.tensordot(is_child.float(), grad_states, 1)
