"""Token sequences with shared prefixes, and their packing into batches that hold each token once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preferent.common.arithmetic import ceil_div

TokenIds = NDArray[np.int32]


class TokenSequence(NamedTuple):
    """A sequence with its prompt. `scored` is the loss mask of completion `completion_index`."""

    ids: TokenIds  # (num_tokens,)
    scored: NDArray[np.bool_]  # (num_tokens,)
    completion_index: int = 0

    @property
    def loss_start(self) -> int:
        """The position of the first token in the loss mask."""
        return int(self.scored.argmax())

    @property
    def loss_stop(self) -> int:
        """The position after the last token in the loss mask."""
        return len(self.scored) - int(self.scored[::-1].argmax())

    def truncate(self, length: int) -> TokenSequence:
        return TokenSequence(self.ids[:length], self.scored[:length], self.completion_index)


# The sequences of one example, ordered by `completion_index`. A multi-turn completion may have several.
PrefixTree = list[TokenSequence]


def build_sequence(
    prompt_ids: Sequence[int] | TokenIds, completion_ids: Sequence[int] | TokenIds, completion_index: int = 0
) -> TokenSequence:
    ids = np.concatenate([prompt_ids, completion_ids]).astype(np.int32)
    return TokenSequence(ids, np.arange(len(ids)) >= len(prompt_ids), completion_index)


def count_common_prefix(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    mismatches = np.flatnonzero(first[:length] != second[:length])
    return int(mismatches[0]) if len(mismatches) else length


def select_padding_id(sequences: Sequence[TokenIds]) -> int:
    """Return a text token of `sequences`. A pad token's zero embedding makes Gemma 3n's gradients NaN."""
    return min((int(ids.min()) for ids in sequences if len(ids)), default=0)


@dataclass(frozen=True)
class PackedBatch:
    """A trie of token sequences in depth-first order, with one slot per node.

    The token in slot `i` attends to the one in slot `j` exactly when `j <= i < subtree_ends[j]`.
    """

    ids: NDArray[np.int64]  # (num_slots,)
    positions: NDArray[np.int64]  # (num_slots,)
    subtree_ends: NDArray[np.int64]  # (num_slots,)
    sequence_slots: list[NDArray[np.int64]]  # For each input sequence, the slot of each of its tokens.
    group_ids: NDArray[np.int64]  # (num_slots,)

    def get_parent_indices(self, cached_length: int = 0) -> NDArray[np.int64]:
        """For the slots after `cached_length`, return the parent's index among them, or -1 if it has none.

        Padding continues the last sequence, where it changes no other token and starts no further chain.
        """
        parent_slots = np.arange(len(self.ids)) - 1
        for slots in self.sequence_slots:
            parent_slots[slots] = np.append(-1, slots)[:-1]
        return np.maximum(parent_slots[cached_length:] - cached_length, -1)


def pack_sequences(
    sequences: Sequence[TokenIds],
    multiple: int = 1,
    cached_length: int = 0,
    group_ids: Sequence[int] | None = None,
) -> PackedBatch:
    """Merge `sequences` into a trie, so that a common prefix takes its slots once.

    Padding makes the number of slots after the first `cached_length` a multiple of `multiple`, for faster
    matrix multiplications. Sequences share slots only if their `group_ids` are equal. Padding has group 0.
    """
    group_ids = group_ids or [0] * len(sequences)
    capacity = sum(map(len, sequences)) + multiple
    ids, positions, slot_group_ids = np.zeros((3, capacity), np.int64)
    subtree_ends = np.arange(1, capacity + 1)
    sequence_slots = [np.zeros(0, np.int64)] * len(sequences)
    previous_sequence, slots, slot_count = np.zeros(0, np.int32), np.zeros(0, np.int64), 0
    # In sorted order, no earlier sequence has a longer common prefix with a sequence than its predecessor.
    order = sorted(range(len(sequences)), key=lambda index: (group_ids[index], sequences[index].tobytes()))
    for index in order:
        sequence = sequences[index]
        is_same_group = slot_group_ids[slot_count - 1] == group_ids[index]
        prefix_length = count_common_prefix(previous_sequence, sequence) if is_same_group else 0
        new_slots = np.arange(slot_count, slot_count + len(sequence) - prefix_length)
        slots = np.concatenate([slots[:prefix_length], new_slots])
        slot_count += len(new_slots)
        ids[slots] = sequence
        positions[slots] = np.arange(len(sequence))
        subtree_ends[slots] = slot_count
        slot_group_ids[new_slots] = group_ids[index]
        sequence_slots[index], previous_sequence = slots, sequence
    ids[slot_count:] = select_padding_id(sequences)
    slot_count += (cached_length - slot_count) % multiple
    return PackedBatch(
        ids[:slot_count],
        positions[:slot_count],
        subtree_ends[:slot_count],
        sequence_slots,
        slot_group_ids[:slot_count],
    )


def count_tree_tokens(tree: PrefixTree) -> int:
    """Return the number of tokens in `tree`. A prefix shared with its first sequence counts once."""
    first_ids = tree[0].ids
    return len(first_ids) + sum(
        len(sequence.ids) - count_common_prefix(first_ids, sequence.ids) for sequence in tree[1:]
    )


def split_by_budget(token_counts: Sequence[int], token_budget: int, world_size: int = 1) -> list[list[int]]:
    """Partition the indices of `token_counts` into balanced bins of at most `token_budget` tokens.

    Where possible, the number of bins is a multiple of `world_size`. An oversized item gets its own bin.
    """
    total_tokens = sum(min(count, token_budget) for count in token_counts)
    bin_count = ceil_div(total_tokens, token_budget * world_size) * world_size
    bins: list[list[int]] = [[] for _ in range(bin_count)]
    bin_sizes = [0] * bin_count
    for index in sorted(range(len(token_counts)), key=lambda index: -token_counts[index]):
        bin_index = bin_sizes.index(min(bin_sizes))
        if bin_sizes[bin_index] and bin_sizes[bin_index] + token_counts[index] > token_budget:
            bin_index = len(bins)
            bins.append([])
            bin_sizes.append(0)
        bins[bin_index].append(index)
        bin_sizes[bin_index] += token_counts[index]
    return [sorted(indices) for indices in bins if indices]
