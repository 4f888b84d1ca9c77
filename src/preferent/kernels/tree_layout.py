"""Index tensors that let a convolution or a recurrence run along every path of a forest of tokens.

`parent_indices[i]` is the token before token `i` in its sequence, or -1 for a root. A parent precedes its
children. The indices are computed on the host, once per forward pass, and all layers share them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.host_transfer import copy_to_device


class ConvolutionIndices(NamedTuple):
    """The windows that are not consecutive tokens of the pass, as rows of a table of inputs.

    The table holds each root's `history_length` earlier inputs, and then those of `table_tokens`.
    """

    table_tokens: Tensor
    boundary_tokens: Tensor  # (num_boundary_tokens,): the first `history_length` tokens of each branch.
    window_rows: Tensor  # (num_boundary_tokens, history_length + 1)
    final_rows: Tensor  # (num_final_states, history_length)


class ChunkLevel(NamedTuple):
    """The chunks with the same number of ancestor chunks, which can run as one batch."""

    offsets: Tensor  # (num_chunks + 1,), on the host: the chunk boundaries within the level's tokens.
    # (num_chunks,): indices into the previous level, or at first into the roots. None stands for 0, 1, 2, ...
    parent_indices: Tensor | None
    state_count: int  # Only this many chunks, the first, have an exit state that is used.
    final_indices: Tensor | None  # The chunks whose exit state is a final state, or None if there are none.


class ChunkSchedule(NamedTuple):
    """Chains of tokens, ordered by level. A chunk ends wherever another chunk or the caller needs a state."""

    levels: list[ChunkLevel]
    chunk_count: int
    token_indices: Tensor  # (num_slots,): the token in each slot of each chunk.
    token_mask: Tensor  # (num_slots,): False for a slot that pads a chunk.
    slot_indices: Tensor  # (num_tokens,): the inverse of `token_indices`.
    final_order: Tensor  # (num_final_states,): indices into the concatenated final states of the levels.


class TreeLayout:
    """The kernels return the state after each token in `final_indices`, which may repeat."""

    def __init__(
        self, parent_indices: np.ndarray, device: torch.device, final_indices: np.ndarray | None = None
    ) -> None:
        self._parent_indices, self._device = parent_indices, device
        self._final_indices = np.zeros(0, np.int64) if final_indices is None else final_indices
        self.root_indices = np.flatnonzero(parent_indices < 0)
        self._starts_branch = parent_indices != np.arange(len(parent_indices)) - 1
        self._starts_branch[0] = True
        self._convolution_indices: dict[int, ConvolutionIndices] = {}
        self._schedules: dict[int | None, ChunkSchedule] = {}

    def get_convolution_indices(self, history_length: int) -> ConvolutionIndices:
        """`history_length` is the kernel size minus one."""
        if history_length not in self._convolution_indices:
            self._convolution_indices[history_length] = self._build_convolution_indices(history_length)
        return self._convolution_indices[history_length]

    def get_chunk_schedule(self, chunk_size: int | None) -> ChunkSchedule:
        """Chunks are padded to `chunk_size`. With None, they have any length and no padding."""
        if chunk_size not in self._schedules:
            self._schedules[chunk_size] = self._build_chunk_schedule(chunk_size)
        return self._schedules[chunk_size]

    def _build_convolution_indices(self, history_length: int) -> ConvolutionIndices:
        root_count = len(self.root_indices)
        first_token_row = root_count * history_length
        parent_rows = np.concatenate([np.arange(first_token_row) - 1, first_token_row + self._parent_indices])
        parent_rows[first_token_row + self.root_indices] = np.arange(1, root_count + 1) * history_length - 1

        def list_windows(last_tokens: np.ndarray, length: int) -> np.ndarray:
            windows, rows = np.empty((len(last_tokens), length), np.int64), first_token_row + last_tokens
            for column in reversed(range(length)):
                windows[:, column], rows = rows, parent_rows[rows]
            return windows

        boundary_tokens = np.flatnonzero(_compute_offsets(self._starts_branch) < history_length)
        windows = list_windows(boundary_tokens, history_length + 1)
        final_windows = list_windows(self._final_indices, history_length)
        used_rows = np.unique(
            np.concatenate([np.arange(first_token_row), windows.ravel(), final_windows.ravel()])
        )
        arrays = (
            used_rows[first_token_row:] - first_token_row,
            boundary_tokens,
            np.searchsorted(used_rows, windows),
            np.searchsorted(used_rows, final_windows),
        )
        return ConvolutionIndices(*map(self._to_device, arrays))

    def _build_chunk_schedule(self, chunk_size: int | None) -> ChunkSchedule:
        token_count = len(self._parent_indices)
        tokens = np.arange(token_count)
        starts_chunk = np.append(self._starts_branch, True)
        starts_chunk[self._parent_indices[self._starts_branch] + 1] = True
        starts_chunk[self._final_indices + 1] = True
        starts_chunk = starts_chunk[:-1]
        if chunk_size:
            starts_chunk = _compute_offsets(starts_chunk) % chunk_size == 0
        starts, chunk_of_token = np.flatnonzero(starts_chunk), starts_chunk.cumsum() - 1
        parents = np.append(chunk_of_token, -1)[self._parent_indices[starts]]
        depths, heights = _compute_depths_and_heights(parents.tolist())
        has_exit_state = heights > 0
        has_exit_state[chunk_of_token[self._final_indices]] = True

        # With the longest chains first, a level without forks continues the first chunks of the previous one.
        order = np.lexsort((~has_exit_state, -heights, depths))
        ranks = np.argsort(order)
        sizes = np.full(len(starts), chunk_size) if chunk_size else np.diff(starts, append=token_count)[order]
        offsets = np.append(0, sizes.cumsum())
        slot_indices = offsets[ranks[chunk_of_token]] + tokens - starts[chunk_of_token]
        token_indices = np.full(offsets[-1], -1)
        token_indices[slot_indices] = tokens
        final_ranks, final_order = np.unique(ranks[chunk_of_token[self._final_indices]], return_inverse=True)

        levels, previous_start, start = [], 0, 0
        for stop in np.bincount(depths).cumsum().tolist():
            chunks = order[start:stop]
            if start:
                level_parents = ranks[parents[chunks]] - previous_start
            else:
                level_parents = np.searchsorted(self.root_indices, starts[chunks])
            keeps_order = np.array_equal(level_parents, np.arange(stop - start))
            level_finals = final_ranks[(start <= final_ranks) & (final_ranks < stop)] - start
            levels.append(
                ChunkLevel(
                    torch.from_numpy(offsets[start : stop + 1] - offsets[start]),
                    None if keeps_order else self._to_device(level_parents),
                    int(has_exit_state[chunks].sum()),
                    self._to_device(level_finals) if len(level_finals) else None,
                )
            )
            previous_start, start = start, stop
        arrays = token_indices.clip(0), token_indices >= 0, slot_indices, final_order
        return ChunkSchedule(levels, len(starts), *map(self._to_device, arrays))

    def _to_device(self, values: np.ndarray) -> Tensor:
        return copy_to_device(values, self._device)


def _compute_offsets(is_start: np.ndarray) -> np.ndarray:
    """Return each element's distance from the latest element at which `is_start` is true."""
    indices = np.arange(len(is_start))
    return indices - np.maximum.accumulate(indices * is_start)


def _compute_depths_and_heights(parents: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's distance from its root, and from its farthest leaf."""
    depths, heights = [0] * len(parents), [0] * len(parents)
    edges = [(node, parent) for node, parent in enumerate(parents) if parent >= 0]
    for node, parent in edges:
        depths[node] = depths[parent] + 1
    for node, parent in reversed(edges):
        heights[parent] = max(heights[parent], heights[node] + 1)
    return np.array(depths), np.array(heights)
