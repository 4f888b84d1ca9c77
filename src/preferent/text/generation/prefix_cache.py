"""Assigns cache pages and recurrent states to sequences, so that a common prefix is stored once."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from preferent.common.arithmetic import ceil_div
from preferent.kernels.paged_attention import PAGE_SIZE
from preferent.text.data.prefix_tree import TokenIds, count_common_prefix
from preferent.text.generation.block_allocator import SCRATCH_BLOCK, BlockAllocator


@dataclass(eq=False)
class CacheEntry:
    """The cache of one sequence. Keys can be shared only between entries of equal `rope_length`."""

    token_ids: TokenIds  # The tokens that other sequences may reuse.
    rope_length: int
    page_ids: list[int] = field(default_factory=list)
    state_row: int = SCRATCH_BLOCK
    is_prefilled: bool = False
    sort_key: tuple[int, bytes, int] = (0, b"", 0)

    def get_slots(self, length: int) -> np.ndarray:
        """Return the cache slots of the first `length` positions."""
        first_slots = np.array(self.page_ids[: ceil_div(length, PAGE_SIZE)], np.int64) * PAGE_SIZE
        return (first_slots[:, None] + np.arange(PAGE_SIZE)).ravel()[:length]


class Allocation(NamedTuple):
    """A new entry, and what its prefill can skip."""

    entry: CacheEntry
    shared_length: int  # The positions in pages that another entry writes or has written.
    source_slots: np.ndarray  # The cache slots of a prefix that is already computed.
    source_state_row: int  # The recurrent state after that prefix, or -1.
    new_token_count: int  # The tokens that it adds to the prefill pass.


class PrefixIndex:
    """Entries in lexicographic order, in which the longest common prefix is with a neighbor."""

    def __init__(self) -> None:
        self._entries: list[CacheEntry] = []

    def add(self, entry: CacheEntry) -> None:
        insort(self._entries, entry, key=attrgetter("sort_key"))

    def discard(self, entry: CacheEntry) -> None:
        index = self._find_index(entry)
        if self._entries[index : index + 1] == [entry]:
            del self._entries[index]

    def find_matches(self, entry: CacheEntry) -> list[tuple[CacheEntry, int]]:
        """Return the neighbors of `entry`, each with the length of their common prefix."""
        index = self._find_index(entry)
        return [
            (neighbor, count_common_prefix(neighbor.token_ids, entry.token_ids))
            for neighbor in self._entries[max(index - 1, 0) : index + 1]
            if neighbor.rope_length == entry.rope_length
        ]

    def _find_index(self, entry: CacheEntry) -> int:
        return bisect_left(self._entries, entry.sort_key, key=attrgetter("sort_key"))


class PrefixCache:
    """The entries of running sequences, and idle entries of finished ones, which are evicted oldest first.

    `state_rows` is None for a model without recurrent layers. A recurrent state cannot be rewound, so with
    one, only a sequence that extends a whole idle entry skips any computation.
    """

    def __init__(self, pages: BlockAllocator, state_rows: BlockAllocator | None) -> None:
        self.pages, self.state_rows = pages, state_rows
        self._all_entries, self._idle_index = PrefixIndex(), PrefixIndex()
        self._idle_entries: dict[CacheEntry, None] = {}  # An ordered set.
        self._serial_numbers = count()

    def allocate_entry(
        self, token_ids: TokenIds, rope_length: int, headroom_pages: int, is_required: bool
    ) -> Allocation | None:
        """Return None if the budget would leave fewer than `headroom_pages` free, unless `is_required`."""
        entry = CacheEntry(token_ids, rope_length)
        self._update_sort_key(entry)
        while True:
            matches = self._all_entries.find_matches(entry)
            source, common_length = max(matches, key=lambda match: match[1], default=(entry, 0))
            shared_pages = source.page_ids[: common_length // PAGE_SIZE]
            new_page_count = ceil_div(len(token_ids), PAGE_SIZE) - len(shared_pages)
            has_state_row = not self.state_rows or self.state_rows.can_allocate(1)
            if has_state_row and self.pages.can_allocate(new_page_count + headroom_pages):
                break
            if not self._evict_oldest():
                if is_required:
                    break
                return None
        entry.page_ids = self.pages.share(shared_pages) + self.pages.allocate(new_page_count)
        # An entry that is not prefilled yet is in the same pass, which computes a common prefix once.
        pending_length = 0 if source.is_prefilled else common_length
        if self.state_rows:
            (entry.state_row,) = self.state_rows.allocate(1)
            source = self._find_extended_entry(entry) or entry
            common_length = len(source.token_ids)
        cached_length = common_length if source.is_prefilled else 0
        allocation = Allocation(
            entry,
            shared_length=len(shared_pages) * PAGE_SIZE,
            source_slots=source.get_slots(cached_length),
            source_state_row=source.state_row if source.is_prefilled else -1,
            new_token_count=len(token_ids) - max(cached_length, pending_length),
        )
        self._all_entries.add(entry)
        return allocation

    def extend_entry(self, entry: CacheEntry, length: int, is_required: bool) -> bool:
        """Give `entry` pages for `length` positions. Return False if they exceed the budget."""
        new_page_count = max(ceil_div(length, PAGE_SIZE) - len(entry.page_ids), 0)
        while new_page_count and not self.pages.can_allocate(new_page_count):
            if not self._evict_oldest():
                if is_required:
                    break
                return False
        entry.page_ids += self.pages.allocate(new_page_count)
        return True

    def grow_pools(self, headroom_pages: int) -> None:
        """Call between allocating and using the cache."""
        self.pages.grow_pool(headroom_pages)
        if self.state_rows:
            self.state_rows.grow_pool()

    def mark_prefilled(self, entry: CacheEntry) -> None:
        """`entry` replaces the idle entry that it extends."""
        entry.is_prefilled = True
        if extended_entry := self._find_extended_entry(entry):
            self.release_entry(extended_entry)

    def retain_entry(self, entry: CacheEntry, token_ids: TokenIds) -> None:
        """Keep a finished sequence's `entry`, now of `token_ids`, until it is extended or evicted."""
        self._all_entries.discard(entry)
        page_count = ceil_div(len(token_ids), PAGE_SIZE)
        self.pages.release(entry.page_ids[page_count:])
        entry.token_ids, entry.page_ids = token_ids, entry.page_ids[:page_count]
        self._update_sort_key(entry)
        self._all_entries.add(entry)
        self._idle_index.add(entry)
        self._idle_entries[entry] = None

    def release_entry(self, entry: CacheEntry) -> None:
        self._all_entries.discard(entry)
        self._idle_index.discard(entry)
        self._idle_entries.pop(entry, None)
        self.pages.release(entry.page_ids)
        if self.state_rows:
            self.state_rows.release([entry.state_row])

    def _find_extended_entry(self, entry: CacheEntry) -> CacheEntry | None:
        matches = self._idle_index.find_matches(entry)
        return next((idle for idle, length in matches if length == len(idle.token_ids)), None)

    def _evict_oldest(self) -> bool:
        if not self._idle_entries:
            return False
        self.release_entry(next(iter(self._idle_entries)))
        return True

    def _update_sort_key(self, entry: CacheEntry) -> None:
        entry.sort_key = entry.rope_length, entry.token_ids.tobytes(), next(self._serial_numbers)
