"""Fills the cache of new sequences in one packed pass, which skips the tokens that are cached already."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from preferent.kernels.block_attention import AttentionParams, MaskFunction
from preferent.kernels.host_transfer import copy_indices_to_device
from preferent.kernels.paged_attention import PAGE_SIZE
from preferent.text.data.prefix_tree import PackedBatch, pack_sequences
from preferent.text.generation.kv_cache import KVCache, move_tokens_first
from preferent.text.generation.prefix_cache import Allocation
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.packed_attention import AttentionFunction, PackedAttention
from preferent.text.modeling.recurrent_cache import Recurrence


class PrefillPass:
    """The sequences form a prefix tree. A tree slot is a node of it, and a cache slot is a page position."""

    def __init__(self, engine: Engine, cache: KVCache, allocations: Sequence[Allocation]) -> None:
        self._engine, self._cache, self._allocations = engine, cache, allocations
        self._batch = batch = _pack_allocations(allocations, is_recurrent=cache.states is not None)
        # By tree slot: where an earlier pass stored the token (or -1), and where this pass can read it.
        source_slots, readable_slots = np.full((2, len(batch.ids)), -1)
        written_tree_slots, written_cache_slots = [], []
        for allocation, tree_slots in zip(allocations, batch.sequence_slots, strict=True):
            source_slots[tree_slots[: len(allocation.source_slots)]] = allocation.source_slots
            readable_slots[tree_slots] = cache_slots = allocation.entry.get_slots(len(tree_slots))
            written_tree_slots.append(tree_slots[allocation.shared_length :])
            written_cache_slots.append(cache_slots[allocation.shared_length :])
        tree_slots, cache_slots = np.concatenate(written_tree_slots), np.concatenate(written_cache_slots)
        is_copied, is_new = source_slots[tree_slots] >= 0, source_slots < 0
        self._query_slots = np.flatnonzero(is_new)
        self._token_indices = np.where(is_new, is_new.cumsum() - 1, -1)  # Each tree slot's index in the pass.
        self._copy_sources = self._locate_slots(source_slots[tree_slots[is_copied]])
        self._copy_targets = self._locate_slots(cache_slots[is_copied])
        self._write_indices = engine.to_index_tensor(self._token_indices[tree_slots[~is_copied]])
        self._write_targets = self._locate_slots(cache_slots[~is_copied])
        self._read_sources = None if is_new.all() else self._locate_slots(readable_slots)

    def run(self) -> None:
        engine, batch, cache = self._engine, self._batch, self._cache
        # Copies come first, since the pass may overwrite a source that was evicted after its lookup.
        for pages in cache.pages if len(self._copy_sources[0]) else ():
            page_ids, offsets = self._copy_targets
            pages.write(page_ids, offsets, *pages.read(*self._copy_sources))
        if cache.states:
            rows = np.array([(item.source_state_row, item.entry.state_row) for item in self._allocations])
            cache.states.copy_rows(*rows.T)
        if not len(self._query_slots):
            return
        sequences = [allocation.entry.token_ids for allocation in self._allocations]
        token_indices = [self._token_indices[tree_slots] for tree_slots in batch.sequence_slots]
        inputs = [values[self._query_slots] for values in (batch.ids, batch.positions, batch.group_ids)]
        # No output is needed, and a single one lets the last layer skip the other tokens.
        inputs.append(np.zeros(1, np.int64))
        token_ids, positions, lengths, output_indices = copy_indices_to_device(inputs, engine.device)
        with engine.images.attach(sequences, token_indices, is_packed=True):
            engine.run_backbone(
                self._build_attention,
                token_ids,
                positions,
                lengths,
                output_indices,
                recurrence=self._build_recurrence(token_indices),
            )

    def _locate_slots(self, cache_slots: np.ndarray) -> Sequence[Tensor]:
        return copy_indices_to_device(np.divmod(cache_slots, PAGE_SIZE), self._engine.device)

    def _build_recurrence(self, token_indices: list[np.ndarray]) -> Recurrence | None:
        if not self._cache.states:
            return None
        parent_indices, initial_rows = np.full((2, len(self._query_slots)), -1)
        final_indices, final_rows = [], []
        for allocation, indices in zip(self._allocations, token_indices, strict=True):
            if len(new_indices := indices[indices >= 0]):
                parent_indices[new_indices[1:]] = new_indices[:-1]
                initial_rows[new_indices[0]] = allocation.entry.state_row if indices[0] < 0 else -1
                final_indices.append(new_indices[-1])
                final_rows.append(allocation.entry.state_row)
        return self._cache.states.build_prefill(
            parent_indices, np.array(final_indices), np.array(final_rows), initial_rows
        )

    def _build_attention(self, mask_function: MaskFunction) -> AttentionFunction:
        attention = PackedAttention(
            self._batch, self._engine.device, mask_function, query_slots=self._query_slots
        )

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
        ) -> Tensor:
            pages = self._cache.layers[layer].pages
            new_states = (move_tokens_first(states)[self._write_indices] for states in (key, value))
            pages.write(*self._write_targets, *new_states)
            if self._read_sources is not None:
                all_states = pages.read(*self._read_sources)
                key, value = (states.contiguous().transpose(0, 1)[None] for states in all_states)
            return attention(layer, query, key, value, params)

        return attend


def _pack_allocations(allocations: Sequence[Allocation], is_recurrent: bool) -> PackedBatch:
    """Return the tree, with RoPE lengths as its `group_ids`.

    A recurrent state exists only at the end of its prefix, so sequences with different ones share no node.
    """
    keys = [
        (allocation.entry.rope_length, allocation.source_state_row if is_recurrent else -1)
        for allocation in allocations
    ]
    distinct_keys, group_ids = np.unique(keys, axis=0, return_inverse=True)
    sequences = [allocation.entry.token_ids for allocation in allocations]
    batch = pack_sequences(sequences, group_ids=group_ids.ravel().tolist())
    return replace(batch, group_ids=distinct_keys[batch.group_ids, 0])
