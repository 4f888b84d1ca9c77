"""Continuous batching: between rounds of decoding, finished rows leave the batch and waiting ones join it.

A sequence's prefill covers all its tokens but the last, which is the input of its first decoding step.
"""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from preferent.common.arithmetic import ceil_div
from preferent.kernels.paged_attention import PAGE_SIZE
from preferent.text.generation.block_allocator import BlockAllocator
from preferent.text.generation.decoder import Decoder, DecodeRow
from preferent.text.generation.prefill import PrefillPass
from preferent.text.generation.prefix_cache import Allocation, CacheEntry, PrefixCache
from preferent.text.generation.sequence import SequenceState
from preferent.text.generation.stop_condition import StopCondition
from preferent.text.generation.token_sampling import TokenSampler

# A sequence is admitted only if the cache could also hold this many more tokens of every row.
_LOOKAHEAD_TOKENS = 128
# A prefill pass has a fixed cost, so a full batch is refilled once this fraction of its rows is free.
_REFILL_FRACTION = 1 / 8
# A prefill pass gathers its cached tokens, of which it may have this many times its token budget.
_CONTEXT_BUDGET_FACTOR = 32
# The host finds stop strings only between rounds, so they make each round this many times shorter.
_STOP_STRING_ROUND_DIVISOR = 4


class Scheduler(Protocol):
    """A session appends its new sequences to `waiting`."""

    waiting: deque[SequenceState]

    @property
    def has_pending(self) -> bool: ...

    def step(self) -> list[SequenceState]:
        """Decode some tokens, and return the sequences that finished."""


@dataclass(eq=False)
class RunningRow:
    sequence: SequenceState
    entry: CacheEntry
    rope_threshold: int
    rotary_offset: int = 0

    @property
    def remaining_steps(self) -> int:
        return self.sequence.count_remaining_steps(self.rope_threshold)

    def count_lookahead_pages(self) -> int:
        length = self.sequence.length + min(self.remaining_steps, _LOOKAHEAD_TOKENS)
        return max(ceil_div(length, PAGE_SIZE) - len(self.entry.page_ids), 0)


class PagedScheduler:
    """Implements `Scheduler`. If the cache outgrows `cache_bytes`, the newest rows are recomputed later."""

    def __init__(
        self, decoder: Decoder, sampler: TokenSampler, stop: StopCondition, cache_bytes: int
    ) -> None:
        self.waiting: deque[SequenceState] = deque()
        self._decoder, self._engine, self._sampler, self._stop = decoder, decoder.engine, sampler, stop
        self._rows: list[RunningRow] = []
        self._max_rows = decoder.limits.batch_buckets[-1]
        divisor = _STOP_STRING_ROUND_DIVISOR if stop.strings else 1
        self._steps_per_round = ceil_div(decoder.limits.steps_per_round, divisor)
        state_rows = None
        if decoder.cache.states:
            cache_bytes //= 2
            max_state_rows = cache_bytes // self._engine.recurrent_layers.row_bytes
            state_rows = BlockAllocator(max_state_rows, decoder.resize_states)
        pages = BlockAllocator(cache_bytes // max(decoder.cache.page_bytes, 1), decoder.cache.resize_pages)
        self.prefix_cache = PrefixCache(pages, state_rows)
        decoder.set_stop_ids(stop.token_ids)

    @property
    def has_pending(self) -> bool:
        return bool(self.waiting or self._rows)

    def step(self) -> list[SequenceState]:
        free_row_count = self._max_rows - len(self._rows)
        if free_row_count >= min(len(self.waiting), _REFILL_FRACTION * self._max_rows):
            while allocations := self._admit_sequences():
                self._prefill_rows(allocations)
        if not self._rows:
            return []
        step_count = min(max(row.remaining_steps for row in self._rows), self._steps_per_round)
        self._extend_entries(step_count)
        return self._decode_round(step_count)

    def _admit_sequences(self) -> list[Allocation]:
        """Move as many waiting sequences into the batch as one prefill pass takes."""
        allocations: list[Allocation] = []
        rope, token_budget = self._engine.rope, self._decoder.limits.prefill_token_budget
        new_token_count = cached_token_count = 0
        lookahead_pages = self._count_lookahead_pages() if self.waiting else 0
        while self.waiting and len(self._rows) < self._max_rows:
            sequence = self.waiting[0]
            is_full = max(new_token_count, cached_token_count // _CONTEXT_BUDGET_FACTOR) >= token_budget
            # The later members of a group add no token to the pass.
            if is_full and (sequence.member_index == 0 or sequence.token_ids):
                break
            allocation = self.prefix_cache.allocate_entry(
                sequence.build_context_ids()[:-1],
                rope.get_canonical_length(sequence.length),
                headroom_pages=lookahead_pages + ceil_div(_LOOKAHEAD_TOKENS, PAGE_SIZE),
                is_required=not self._rows,
            )
            if allocation is None:
                break
            row = RunningRow(
                self.waiting.popleft(), allocation.entry, rope.get_next_threshold(sequence.length)
            )
            self._rows.append(row)
            allocations.append(allocation)
            lookahead_pages += row.count_lookahead_pages()
            new_token_count += allocation.new_token_count
            cached_token_count += len(allocation.source_slots)
        return allocations

    def _count_lookahead_pages(self) -> int:
        return sum(row.count_lookahead_pages() for row in self._rows)

    def _prefill_rows(self, allocations: list[Allocation]) -> None:
        self.prefix_cache.grow_pools(self._count_lookahead_pages())
        with self._decoder.use_fused_projections():
            PrefillPass(self._engine, self._decoder.cache, allocations).run()
        for row in self._rows[-len(allocations) :]:
            self.prefix_cache.mark_prefilled(row.entry)
            row.rotary_offset = self._engine.images.get_position_offset(row.sequence.request.prompt_ids)

    def _extend_entries(self, step_count: int) -> None:
        """Allocate the pages of the next round. Preempt the newest rows until they fit."""
        index = 0
        while index < len(self._rows):
            row = self._rows[index]
            length = row.sequence.length + min(row.remaining_steps, step_count)
            if self.prefix_cache.extend_entry(row.entry, length, is_required=len(self._rows) == 1):
                index += 1
            else:
                self._requeue_row(self._rows.pop())
        self.prefix_cache.grow_pools(self._count_lookahead_pages())

    def _decode_round(self, step_count: int) -> list[SequenceState]:
        rows, self._rows = self._rows, []
        inputs = [
            DecodeRow(
                row.sequence.last_token_id,
                row.sequence.length - 1,
                row.rotary_offset,
                row.remaining_steps,
                row.entry.state_row,
                row.entry.page_ids,
                row.sequence.get_uniform_samples(step_count),
            )
            for row in rows
        ]
        token_ids, log_probs, entropies = self._decoder.run_round(inputs, step_count, self._sampler)
        outputs = zip(token_ids.astype(int).tolist(), log_probs.tolist(), entropies.tolist(), strict=True)
        finished_sequences = []
        for row, row_outputs in zip(rows, outputs, strict=True):
            sequence = row.sequence
            row_ids, row_log_probs, row_entropies = (values[: row.remaining_steps] for values in row_outputs)
            decoded_length = sequence.length + len(row_ids)
            sequence.append_tokens(row_ids, row_log_probs, row_entropies, self._stop)
            if sequence.is_finished:
                has_stop_token = sequence.last_token_id in self._stop.token_ids
                self._finish_row(row, is_state_current=has_stop_token or sequence.length == decoded_length)
                finished_sequences.append(sequence)
            elif row.remaining_steps:
                self._rows.append(row)
            else:
                self._requeue_row(row)
        return finished_sequences

    def _finish_row(self, row: RunningRow, is_state_current: bool) -> None:
        """The device decodes past a stop string, so a recurrent state may be ahead of its sequence."""
        if row.sequence.request.is_final or (self._decoder.cache.states and not is_state_current):
            self.prefix_cache.release_entry(row.entry)
        else:
            self.prefix_cache.retain_entry(row.entry, row.sequence.build_context_ids()[:-1])

    def _requeue_row(self, row: RunningRow) -> None:
        self.prefix_cache.release_entry(row.entry)
        self.waiting.appendleft(row.sequence)
