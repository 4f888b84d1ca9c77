"""Gated linear attention along the paths of a prefix tree.

Each head has an fp32 state `S`, (key_dim, value_dim). `compute_reference_scan` defines the recurrence, which
is Mamba2's (Dao and Gu 2024) or the gated delta rule (Yang et al. 2025).
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.chunked_scan import L2_NORM_EPS, compute_chunked_scan
from preferent.kernels.fast_path import verify_differentiable_op
from preferent.kernels.fla_scan import compute_fla_scan, supports_fla_scan
from preferent.kernels.tree_layout import TreeLayout


class ScanInputs(NamedTuple):
    """With `is_delta_rule`, queries and keys are L2-normalized, and queries are scaled by key_dim ** -0.5."""

    query: Tensor  # (num_tokens, num_key_heads, key_dim)
    key: Tensor  # (num_tokens, num_key_heads, key_dim)
    value: Tensor  # (num_tokens, num_heads, value_dim). Consecutive heads share a key head.
    log_decay: Tensor  # (num_tokens, num_heads), at most 0
    step_size: Tensor  # (num_tokens, num_heads)
    is_delta_rule: bool

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]


def compute_reference_scan(inputs: ScanInputs, parent_indices: list[int]) -> tuple[Tensor, Tensor]:
    """Return each token's output and state, computed one token at a time."""
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    queries, keys = prepare_queries_and_keys(inputs)
    for index, parent in enumerate(parent_indices):
        state = states[parent] if parent >= 0 else queries.new_zeros(inputs.state_shape)
        state = state * inputs.log_decay[index, :, None, None].float().exp()
        key, update = keys[index, :, :, None], inputs.value[index, :, None].float()
        if inputs.is_delta_rule:
            update = update - key.mT @ state
        states.append(state + inputs.step_size[index, :, None, None] * key * update)
        outputs.append((queries[index, :, None] @ states[-1])[:, 0])
    return torch.stack(outputs), torch.stack(states)


def compute_tree_scan(
    inputs: ScanInputs, layout: TreeLayout, initial_states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the outputs (num_tokens, num_heads, value_dim), and the final states, which have no gradient.

    States are (num_states, *state_shape). `initial_states` are the roots', or None for zeros.
    """
    if supports_fla_scan(inputs.key) and _verify_fla_scan(
        inputs.key.shape[1], inputs.state_shape, inputs.is_delta_rule, inputs.key.device
    ):
        return compute_fla_scan(*inputs, layout, initial_states)
    return _run_chunked_scan(inputs, layout, initial_states)


def prepare_queries_and_keys(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Return (num_tokens, num_heads, key_dim) each, normalized in fp32 if the recurrence requires it."""
    query, key = inputs.query.float(), inputs.key.float()
    if inputs.is_delta_rule:
        query, key = (
            heads * (heads.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt() for heads in (query, key)
        )
        query = query * key.shape[-1] ** -0.5
    return _repeat_heads(query, inputs), _repeat_heads(key, inputs)


def _repeat_heads(heads: Tensor, inputs: ScanInputs) -> Tensor:
    group_size = inputs.value.shape[1] // heads.shape[1]
    return heads[:, :, None].expand(-1, -1, group_size, -1).flatten(1, 2)


def _run_chunked_scan(
    inputs: ScanInputs, layout: TreeLayout, initial_states: Tensor | None
) -> tuple[Tensor, Tensor]:
    query, key = _repeat_heads(inputs.query, inputs), _repeat_heads(inputs.key, inputs)
    return compute_chunked_scan(query, key, *inputs[2:], layout, initial_states)


@cache
def _verify_fla_scan(
    key_head_count: int, state_shape: tuple[int, int, int], is_delta_rule: bool, device: torch.device
) -> bool:
    """Some versions of flash-linear-attention reject the backward pass on some GPUs."""
    head_count, key_dim, value_dim = state_shape
    parent_indices = np.arange(200) - 1
    parent_indices[[120, 190]] = 69, -1
    layout = TreeLayout(parent_indices, device)

    def build_inputs(query: Tensor, key: Tensor, value: Tensor, gates: Tensor) -> ScanInputs:
        log_decay, step_size = gates.sigmoid().unbind(1)
        return ScanInputs(query, key, value, -0.1 * log_decay.float(), step_size, is_delta_rule)

    key_shape = 200, key_head_count, key_dim
    return verify_differentiable_op(
        "flash-linear-attention",
        lambda *tensors: compute_fla_scan(*build_inputs(*tensors), layout, None)[0],
        lambda *tensors: _run_chunked_scan(build_inputs(*tensors), layout, None)[0],
        [key_shape, key_shape, (200, head_count, value_dim), (200, 2, head_count)],
        device,
        torch.bfloat16,
    )
