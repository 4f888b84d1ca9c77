"""The decoding step: a function of static buffers that never waits for the device.

The host uploads a batch, the device runs several steps on it, and the host reads all their tokens at once.
On CUDA, each step is the replay of its batch bucket's graph.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from preferent.kernels.block_attention import AttentionParams, MaskFunction
from preferent.kernels.host_transfer import copy_to_device
from preferent.kernels.paged_attention import PAGE_SIZE, PagedAttention, PageTable
from preferent.text.generation.block_allocator import SCRATCH_BLOCK
from preferent.text.generation.cuda_graphs import GraphCache
from preferent.text.generation.fused_projections import (
    FusedProjection,
    fuse_projections_in_place,
    prepack_projections,
)
from preferent.text.generation.kv_cache import KVCache, compute_window_starts, move_tokens_first
from preferent.text.generation.rotary_tables import RotaryTables
from preferent.text.generation.token_sampling import TokenSampler
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.packed_attention import AttentionFunction
from preferent.text.modeling.patching import override_forwards

_MIN_TABLE_WIDTH = 128


class DecodingLimits(NamedTuple):
    """The settings that differ between devices."""

    batch_buckets: Sequence[int]  # Ascending. A batch is padded to the next one.
    prefill_token_budget: int
    cache_memory_fraction: float  # Of the memory that is available when a session opens.
    steps_per_round: int
    poll_interval: int  # Steps between counts of the finished rows, each of which waits for the device.
    max_finished_fraction: float  # A round ends early if more of its rows have finished.

    @classmethod
    def for_device(cls, device: torch.device) -> Self:
        if device.type == "cpu":
            return cls(range(1, 129), 1024, 0.4, steps_per_round=16, poll_interval=1, max_finished_fraction=0)
        buckets = 8, 16, 32, 64, 128, 192, 256, 384, 512
        return cls(buckets, 8192, 0.7, steps_per_round=64, poll_interval=8, max_finished_fraction=1 / 8)


class DecodeRow(NamedTuple):
    """One sequence's input to a round."""

    token_id: int
    position: int  # Of `token_id`.
    rotary_offset: int  # What M-RoPE adds to the position.
    remaining_steps: int
    state_row: int
    page_ids: list[int]
    uniform_samples: np.ndarray  # (num_steps, 2)


class Decoder:
    """Holds what lasts between sessions: buffers, graphs, and on an accelerator the fused projections.

    Without `is_fused`, the model's layers run as they are, and no graph is captured.
    """

    def __init__(self, engine: Engine, limits: DecodingLimits, is_fused: bool) -> None:
        assert engine.lm_head
        self.engine, self.limits, self.cache = engine, limits, KVCache(engine)
        self._lm_head, self._is_fused = engine.lm_head, is_fused
        device, max_rows = engine.device, limits.batch_buckets[-1]
        has_kernels = all(layer.has_kernel for layer in self.cache.layers.values())
        self.graphs = GraphCache(device, is_fused and device.type == "cuda" and has_kernels)
        self._projections: list[FusedProjection] = []
        self._projection_forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._parameter_addresses: list[int] = []

        zeros = partial(torch.zeros, dtype=torch.long, device=device)
        self._inputs = zeros(5, max_rows)  # The scalar fields of `DecodeRow`.
        self._page_ids = zeros(max_rows, 0)
        self._step_index = zeros(1)
        self._uniform_samples = zeros(limits.steps_per_round, max_rows, 2, dtype=torch.float32)
        # Token ids are exact in fp32, so one transfer returns them with the log-probs and the entropies.
        self._outputs = zeros(limits.steps_per_round, 3, max_rows, dtype=torch.float32)
        self._stop_ids: Collection[int] = ()
        self._stop_mask: Tensor | None = None  # (vocab_size,)
        self._window_starts: dict[MaskFunction, Tensor] = {}
        self._rotary_tables = RotaryTables(engine, 0)

    def load_weights(self) -> None:
        """Use the model's current weights. Graphs stay valid as long as no parameter has moved."""
        model = self.engine.model
        if not self._is_fused:
            return
        if self.engine.device.type == "cpu":
            self._set_projections(self._projections or prepack_projections(model))
        elif self._parameter_addresses == _list_addresses(model):
            for projection in self._projections:
                projection.load_parameters()
        else:
            self.graphs.clear()
            self._set_projections([])
            self._set_projections(fuse_projections_in_place(model))
            self._parameter_addresses = _list_addresses(model)

    def use_fused_projections(self) -> AbstractContextManager[None]:
        return override_forwards(self._projection_forwards)

    def release_memory(self) -> None:
        """Free the cache and any copy of the weights, so that training can use their memory."""
        self.cache.resize_pages(0)
        self.resize_states(0)
        if self.engine.device.type == "cpu":
            self._set_projections([])

    def resize_states(self, row_count: int) -> None:
        if self.cache.states:
            self.graphs.clear()  # Unlike the pages, the states have their addresses in the graphs.
            self.cache.states.resize(row_count)

    def set_stop_ids(self, stop_ids: Collection[int]) -> None:
        self._stop_ids = stop_ids
        if self._stop_mask is not None:
            self._stop_mask.copy_(self._build_stop_mask(len(self._stop_mask)))

    def run_round(self, rows: Sequence[DecodeRow], step_count: int, sampler: TokenSampler) -> np.ndarray:
        """Run up to `step_count` steps. Return token ids, log-probs and entropies, (3, num_rows, num_steps).

        A row's values are undefined after its stop token or its remaining steps.
        """
        table = self.upload_batch(rows, step_count)
        batch_size = len(table.page_ids)
        run_step = partial(self.run_step, table, sampler)
        remaining_steps = self._inputs[DecodeRow._fields.index("remaining_steps"), : len(rows)]
        for completed_steps in range(1, step_count + 1):
            self.graphs.run((batch_size, sampler), run_step)
            if completed_steps % self.limits.poll_interval == 0:
                finished_fraction = (remaining_steps.cpu().numpy() <= 0).mean()
                if finished_fraction > self.limits.max_finished_fraction:
                    break
        return self._outputs[:completed_steps, :, : len(rows)].cpu().numpy().transpose(1, 2, 0)

    def upload_batch(self, rows: Sequence[DecodeRow], step_count: int) -> PageTable:
        """Fill the buffers. Padding rows are finished, and use the scratch page and the scratch state."""
        batch_size = next(bucket for bucket in self.limits.batch_buckets if bucket >= len(rows))
        page_counts = np.array([len(row.page_ids) for row in rows] + [1] * (batch_size - len(rows)))
        self._widen_table(int(page_counts.max()))
        inputs = np.zeros((len(self._inputs), batch_size), np.int64)
        inputs[:, : len(rows)] = np.transpose([row[: len(inputs)] for row in rows])
        page_ids = np.full((batch_size, page_counts.max()), SCRATCH_BLOCK, np.int64)
        for index, row in enumerate(rows):
            page_ids[index, : len(row.page_ids)] = row.page_ids
        uniform_samples = np.stack([row.uniform_samples for row in rows], 1)
        device = self.engine.device
        self._inputs[:, :batch_size] = copy_to_device(inputs, device)
        self._page_ids[:batch_size, : page_ids.shape[1]] = copy_to_device(page_ids, device)
        self._uniform_samples[:step_count, : len(rows)] = copy_to_device(uniform_samples, device)
        self._step_index.zero_()
        return PageTable(self._page_ids[:batch_size], page_counts)

    def run_step(self, table: PageTable, sampler: TokenSampler) -> None:
        """Append one token to each row of the uploaded batch."""
        batch_size = len(table.page_ids)
        token_ids, positions, rotary_offsets, remaining_steps, state_rows = self._inputs[:, :batch_size]
        # A finished row keeps running. It writes past its last valid position, and to the scratch state.
        is_active = remaining_steps > 0
        recurrence = None
        if self.cache.states:
            recurrence = self.cache.states.build_step(state_rows.masked_fill(~is_active, SCRATCH_BLOCK))
        with self.use_fused_projections(), override_forwards(self._rotary_tables.get_forwards()):
            hidden_states = self.engine.run_backbone(
                partial(self._build_attention, table, positions),
                token_ids,
                positions + rotary_offsets,
                positions + 1,
                recurrence=recurrence,
            )
            logits = self._compute_logits(hidden_states)
        uniform_samples = self._uniform_samples.index_select(0, self._step_index)[0, :batch_size]
        new_token_ids, log_probs, entropies = sampler(logits, uniform_samples)
        outputs = torch.stack([new_token_ids.float(), log_probs, entropies])
        self._outputs[:, :, :batch_size].index_copy_(0, self._step_index, outputs[None])
        if self._stop_mask is None:
            self._stop_mask = self._build_stop_mask(logits.shape[1])
        remaining_steps.sub_(1).masked_fill_(self._stop_mask[new_token_ids], 0)
        token_ids.copy_(new_token_ids)
        positions += is_active
        self._step_index += 1

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Without a transform, the logits stay in the compute dtype, which saves a pass over them."""
        head = self._lm_head
        is_transformed = head.scale != 1 or head.softcap
        return head.compute_logits(hidden_states) if is_transformed else head.projection(hidden_states)

    def _build_attention(self, table: PageTable, positions: Tensor, _: MaskFunction) -> AttentionFunction:
        """The layers of one mask share the result. The cache has recorded each layer's mask."""
        attention: PagedAttention | None = None

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
        ) -> Tensor:
            nonlocal attention
            pages, window_mask, _ = self.cache.layers[layer]
            if attention is None:
                window_starts = self._window_starts[window_mask][positions] if window_mask else None
                attention = PagedAttention(table, positions, window_starts)
            query, key, value = map(move_tokens_first, (query, key, value))
            return attention(query, key, value, pages, params)[None]

        return attend

    def _widen_table(self, page_count: int) -> None:
        """Make the page table, and the tables by position, cover `page_count` pages."""
        if page_count <= self._page_ids.shape[1]:
            return
        width = max(1 << (page_count - 1).bit_length(), _MIN_TABLE_WIDTH)
        self.graphs.clear()
        self._page_ids = self._page_ids.new_zeros(len(self._page_ids), width)
        self._rotary_tables = RotaryTables(self.engine, width * PAGE_SIZE)
        masks = {layer.window_mask for layer in self.cache.layers.values()}
        self._window_starts = {
            mask: compute_window_starts(mask, width * PAGE_SIZE, self.engine.device) for mask in masks if mask
        }

    def _build_stop_mask(self, vocab_size: int) -> Tensor:
        return copy_to_device(np.isin(np.arange(vocab_size), list(self._stop_ids)), self.engine.device)

    def _set_projections(self, projections: list[FusedProjection]) -> None:
        self._projections = projections
        self._projection_forwards = {
            module: forward for fused in projections for module, forward in fused.get_forwards().items()
        }


def _list_addresses(model: nn.Module) -> list[int]:
    return [parameter.data_ptr() for parameter in model.parameters()]
