"""One decoding step of gated linear attention, for a batch of sequences whose states are preallocated."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.chunked_scan import L2_NORM_EPS, compute_decay
from preferent.kernels.fast_path import is_on_triton_device, verify_fast_path
from preferent.kernels.linear_attention import ScanInputs, prepare_queries_and_keys

_MAX_PENDING_STEPS = 16


class ScanStepper:
    """Advances rows of the fp32 `states` (num_rows, *state_shape). Call `flush` before any other access."""

    def __init__(self, states: Tensor) -> None:
        self._states = states
        self._pending: _PendingUpdates | None = None

    def step(self, inputs: ScanInputs, rows: Tensor) -> Tensor:
        """Append token `i` to row `rows[i]`, and return the outputs (num_tokens, num_heads, value_dim)."""
        states = self._states
        if is_on_triton_device(states) and _verify_triton_step(
            inputs.key.shape[1], inputs.state_shape, inputs.is_delta_rule, states.device, inputs.value.dtype
        ):
            return _step_with_triton(inputs, states, rows)
        if not states.is_cpu:
            return step_reference_scan(inputs, states, rows)
        if self._pending and (self._pending.is_full or self._pending.rows != rows.tolist()):
            self.flush()
        self._pending = self._pending or _PendingUpdates(states, rows)
        return self._pending.step(inputs)

    def flush(self) -> None:
        if self._pending:
            self._pending.apply()
        self._pending = None


class _PendingUpdates:
    """The latest rank-one updates of some rows, which are applied to their states together.

    Memory traffic dominates a step on a CPU. This way a step reads each state once, and does not write it.
    """

    def __init__(self, states: Tensor, rows: Tensor) -> None:
        _, head_count, key_dim, value_dim = states.shape
        self.rows, self._states, self._step_count = rows.tolist(), states, 0
        shape = len(rows), head_count, _MAX_PENDING_STEPS
        self._keys, self._updates = states.new_empty(*shape, key_dim), states.new_empty(*shape, value_dim)
        # The decay since the stored state, and then the decay since each update.
        self._log_decays = states.new_zeros(len(rows), head_count, 1, 1 + _MAX_PENDING_STEPS)
        vector_indices = torch.arange(head_count * key_dim).view(head_count, 1, key_dim).expand(-1, 2, -1)
        self._vector_indices = (rows.view(-1, 1, 1, 1) * head_count * key_dim + vector_indices).flatten(0, 2)

    @property
    def is_full(self) -> bool:
        return self._step_count == _MAX_PENDING_STEPS

    def step(self, inputs: ScanInputs) -> Tensor:
        count, states = self._step_count, self._states
        queries, keys = prepare_queries_and_keys(inputs)
        readers = torch.stack([queries, keys], 2)  # (num_tokens, num_heads, 2, key_dim)
        decays = compute_decay(self._log_decays[..., : 1 + count].add_(inputs.log_decay[..., None, None]))
        # This is `readers @ states[rows]`, at twice the speed of a matrix product and without the gather.
        reads = F.embedding_bag(
            self._vector_indices,
            states.flatten(0, 2),
            mode="sum",
            per_sample_weights=readers.flatten(0, 2),
        )
        reads = reads.unflatten(0, readers.shape[:3]).mul_(decays[..., :1])
        if count:
            reads += (readers @ self._keys[:, :, :count].mT).mul_(decays[..., 1:]) @ self._updates[
                :, :, :count
            ]
        outputs, predictions = reads.unbind(2)
        errors = inputs.value - predictions if inputs.is_delta_rule else inputs.value.float()
        updates = errors * inputs.step_size[..., None]
        self._keys[:, :, count], self._updates[:, :, count] = keys, updates
        self._step_count += 1
        return outputs.addcmul((queries * keys).sum(-1, keepdim=True), updates)

    def apply(self) -> None:
        count = self._step_count
        decays = compute_decay(self._log_decays[..., : 1 + count])
        keys, updates = self._keys[:, :, :count].mT * decays[..., 1:], self._updates[:, :, :count]
        # A padding row may repeat, and the sum of its updates could diverge.
        for row, index in {row: index for index, row in enumerate(self.rows)}.items():
            self._states[row].mul_(decays[index, ..., :1]).baddbmm_(keys[index], updates[index])


def step_reference_scan(inputs: ScanInputs, states: Tensor, rows: Tensor) -> Tensor:
    queries, keys = (heads[:, :, None] for heads in prepare_queries_and_keys(inputs))
    row_states = states.index_select(0, rows) * inputs.log_decay[..., None, None].float().exp()
    updates = inputs.value[:, :, None].float()
    if inputs.is_delta_rule:
        updates = updates - keys @ row_states
    row_states.addcmul_(keys.mT, updates * inputs.step_size[..., None, None])
    states.index_copy_(0, rows, row_states)
    return (queries @ row_states)[:, :, 0]


def _step_with_triton(inputs: ScanInputs, states: Tensor, rows: Tensor) -> Tensor:
    from preferent.kernels.triton_kernels.recurrent_steps import step_scan

    return step_scan(*inputs, states, rows, L2_NORM_EPS)


@cache
def _verify_triton_step(
    key_head_count: int,
    state_shape: tuple[int, int, int],
    is_delta_rule: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    head_count, key_dim, value_dim = state_shape
    generator = torch.Generator().manual_seed(0)
    shapes = (
        (2, 1, key_head_count, key_dim),
        (1, head_count, value_dim),
        (2, 1, head_count),
        (2, *state_shape),
    )
    heads, value, gates, states = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    query, key = heads.to(dtype)
    inputs = ScanInputs(query, key, value.to(dtype), -gates[0].abs(), gates[1].to(dtype), is_delta_rule)
    rows, expected_states = torch.ones(1, dtype=torch.long, device=device), states.clone()
    return verify_fast_path(
        "the linear attention step",
        lambda: (_step_with_triton(inputs, states, rows), states),
        lambda: (step_reference_scan(inputs, expected_states, rows), expected_states),
        dtype,
    )
