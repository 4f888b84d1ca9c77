"""Attention of one new token per row over a paged KV cache. Neither implementation copies cached tokens.

Position `p` of a row is at offset `p % PAGE_SIZE` of page `page_ids[row, p // PAGE_SIZE]`. A cache slot is
`page_id * PAGE_SIZE + offset`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from preferent.kernels.block_attention import AttentionParams
from preferent.kernels.fast_path import is_on_triton_device, verify_fast_path
from preferent.kernels.host_transfer import copy_indices_to_device, copy_to_device

PAGE_SIZE = 32


class KVPages:
    """One layer's cache. `key` and `value` are examples, (num_tokens, num_kv_heads, head_dim).

    The Triton kernel finds the pages through `addresses`, so a CUDA graph stays valid after `resize`.
    """

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.keys = key.new_zeros(0, *key.shape[1:], PAGE_SIZE)  # Transposed within each page.
        self.values = value.new_zeros(0, value.shape[1], PAGE_SIZE, value.shape[2])
        self.addresses = key.new_zeros(2, dtype=torch.long)
        self.page_bytes = (key[0].nbytes + value[0].nbytes) * PAGE_SIZE

    def resize(self, page_count: int) -> None:
        """Keep the first pages. New ones are zero, since a masked NaN would still reach the output."""
        self.keys, self.values = (_resize_pages(pages, page_count) for pages in (self.keys, self.values))
        addresses = [self.keys.data_ptr(), self.values.data_ptr()]
        self.addresses.copy_(copy_to_device(addresses, self.addresses.device))

    def read(self, page_ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Return keys and values, each (num_tokens, num_kv_heads, head_dim)."""
        return self.keys[page_ids, :, :, offsets], self.values[page_ids, :, offsets]

    def write(self, page_ids: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[page_ids, :, :, offsets] = key
        self.values[page_ids, :, offsets] = value


class PageTiles(NamedTuple):
    """Each pair of a query head and one of its row's pages is a tile. They are ordered by row and head."""

    query_indices: Tensor  # (num_tiles,): row * num_heads + head
    dense_indices: Tensor  # (num_tiles,): query index * max page count + the page's index in its row
    rows: Tensor  # (num_tiles, 1)
    key_positions: Tensor  # (num_tiles, PAGE_SIZE)
    key_indices: Tensor  # (num_tiles, head_dim): rows of `KVPages.keys`, viewed as a matrix
    value_indices: Tensor  # (num_tiles * PAGE_SIZE,): rows of `KVPages.values`, viewed as a matrix
    value_offsets: Tensor  # (batch_size * num_heads,): each query's first entry of `value_indices`


class PageTable:
    """`page_ids` is (batch_size, max_pages) on the device. Each row uses its first `page_counts` pages."""

    def __init__(self, page_ids: Tensor, page_counts: np.ndarray) -> None:
        self.page_ids, self._page_counts = page_ids, page_counts
        self.max_page_count = int(page_counts.max())
        self._tiles_by_shape: dict[tuple[int, int, int], PageTiles] = {}

    def get_tiles(self, head_count: int, kv_head_count: int, head_dim: int) -> PageTiles:
        shape = head_count, kv_head_count, head_dim
        if shape not in self._tiles_by_shape:
            self._tiles_by_shape[shape] = self._build_tiles(*shape)
        return self._tiles_by_shape[shape]

    def _build_tiles(self, head_count: int, kv_head_count: int, head_dim: int) -> PageTiles:
        device, tile_counts = self.page_ids.device, self._page_counts.repeat(head_count)
        queries, columns = np.nonzero(np.arange(self.max_page_count) < tile_counts[:, None])
        arrays = [
            queries,
            queries * self.max_page_count + columns,
            queries // head_count,
            columns,
            queries % head_count // (head_count // kv_head_count),
            (tile_counts.cumsum() - tile_counts) * PAGE_SIZE,
        ]
        query_indices, dense_indices, rows, page_indices, kv_heads, value_offsets = copy_indices_to_device(
            arrays, device
        )
        blocks = (self.page_ids[rows, page_indices] * kv_head_count + kv_heads).int()[:, None]
        page_offsets, dims = (torch.arange(size, device=device).int() for size in (PAGE_SIZE, head_dim))
        return PageTiles(
            query_indices,
            dense_indices,
            rows[:, None],
            key_positions=page_indices[:, None] * PAGE_SIZE + page_offsets,
            key_indices=blocks * head_dim + dims,
            value_indices=(blocks * PAGE_SIZE + page_offsets).flatten(),
            value_offsets=value_offsets.int(),
        )


class PagedAttention:
    """One decoding step. Each row stores its token at `positions`, and attends from `window_starts` to it.

    Both are (batch_size,). `window_starts` is None if every earlier token is visible.
    """

    def __init__(self, table: PageTable, positions: Tensor, window_starts: Tensor | None) -> None:
        self._table, self._positions, self._window_starts = table, positions, window_starts
        self._slots: tuple[Tensor, Tensor] | None = None
        self._bias_by_head_count: dict[int, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pages: KVPages, params: AttentionParams
    ) -> Tensor:
        """Map (batch_size, num_heads or num_kv_heads, head_dim) inputs to the shape of `query`."""
        has_window = self._window_starts is not None
        if supports_paged_kernel(query, value, params, has_window):
            return self.run_kernel(query, key, value, pages, params)
        return self.run_torch(query, key, value, pages, params)

    def run_kernel(
        self, query: Tensor, key: Tensor, value: Tensor, pages: KVPages, params: AttentionParams
    ) -> Tensor:
        """Its shapes depend only on the batch size, so a CUDA graph can replay it."""
        from preferent.kernels.triton_kernels.paged_attention import launch_paged_attention

        page_ids, positions, window_starts = self._table.page_ids, self._positions, self._window_starts
        return launch_paged_attention(
            query, key, value, pages.addresses, page_ids, positions, window_starts, PAGE_SIZE, *params
        )

    def run_torch(
        self, query: Tensor, key: Tensor, value: Tensor, pages: KVPages, params: AttentionParams
    ) -> Tensor:
        """Both products are weighted sums of cache rows, which `embedding_bag` computes in place."""
        batch_size, head_count, head_dim = query.shape
        tiles = self._table.get_tiles(head_count, key.shape[1], head_dim)
        pages.write(*self._get_slots(), key, value)
        queries = (query * params.scale).reshape(-1, head_dim).index_select(0, tiles.query_indices)
        logits = F.embedding_bag(
            tiles.key_indices, pages.keys.view(-1, PAGE_SIZE), mode="sum", per_sample_weights=queries
        )
        if params.softcap:
            logits = logits.div_(params.softcap).tanh_().mul_(params.softcap)
        logits += self._get_bias(tiles, query)
        dense_logits = logits.new_full(
            (batch_size, head_count, self._table.max_page_count * PAGE_SIZE), -torch.inf
        )
        dense_logits.view(-1, PAGE_SIZE).index_copy_(0, tiles.dense_indices, logits)
        if params.sinks is None:
            weights = dense_logits.softmax(-1)
        else:
            sinks = params.sinks.to(logits.dtype).expand(batch_size, -1)[..., None]
            weights = torch.cat([dense_logits, sinks], -1).softmax(-1)[..., :-1]
        weights = weights.reshape(-1, PAGE_SIZE).index_select(0, tiles.dense_indices).flatten()
        output = F.embedding_bag(
            tiles.value_indices,
            pages.values.flatten(0, 2),
            tiles.value_offsets,
            mode="sum",
            per_sample_weights=weights,
        )
        return output.view(batch_size, head_count, -1)

    def _get_slots(self) -> tuple[Tensor, Tensor]:
        if self._slots is None:
            page_ids = self._table.page_ids.gather(1, self._positions[:, None] // PAGE_SIZE)
            self._slots = page_ids[:, 0], self._positions % PAGE_SIZE
        return self._slots

    def _get_bias(self, tiles: PageTiles, query: Tensor) -> Tensor:
        head_count = query.shape[1]
        if head_count not in self._bias_by_head_count:
            is_masked = tiles.key_positions > self._positions[tiles.rows]
            if self._window_starts is not None:
                is_masked |= tiles.key_positions < self._window_starts[tiles.rows]
            bias = query.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)
            self._bias_by_head_count[head_count] = bias
        return self._bias_by_head_count[head_count]


def supports_paged_kernel(query: Tensor, value: Tensor, params: AttentionParams, has_window: bool) -> bool:
    """The first call for each configuration compiles the Triton kernel, and checks it on a small batch."""
    if not is_on_triton_device(query):
        return False
    shapes = tuple(query.shape[1:]), tuple(value.shape[1:])
    has_sinks = params.sinks is not None
    return _verify_kernel(*shapes, query.device, query.dtype, params.softcap, has_sinks, has_window)


@cache
def _verify_kernel(
    query_shape: tuple[int, int],
    value_shape: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype,
    softcap: float | None,
    has_sinks: bool,
    has_window: bool,
) -> bool:
    (head_count, head_dim), (kv_head_count, _) = query_shape, value_shape
    generator = torch.Generator().manual_seed(0)

    def sample_tensor(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    query, key = sample_tensor(2, *query_shape), sample_tensor(2, kv_head_count, head_dim)
    value = sample_tensor(2, *value_shape)
    params = AttentionParams(head_dim**-0.5, softcap, sample_tensor(head_count) if has_sinks else None)
    page_ids = F.pad(copy_to_device([[3, 1, 2], [0, 0, 0]], device), (0, 13))
    positions, window_starts = (copy_to_device(row, device) for row in ([2 * PAGE_SIZE + 5, 3], [7, 0]))
    attention = PagedAttention(
        PageTable(page_ids, np.array([3, 1])), positions, window_starts if has_window else None
    )
    fast_pages, plain_pages = KVPages(key, value), KVPages(key, value)
    for pages in (fast_pages, plain_pages):
        pages.resize(4)
    plain_pages.keys.copy_(fast_pages.keys.copy_(sample_tensor(*fast_pages.keys.shape)))
    plain_pages.values.copy_(fast_pages.values.copy_(sample_tensor(*fast_pages.values.shape)))
    slots = page_ids[:, 0].new_tensor([2, 0]), positions % PAGE_SIZE
    return verify_fast_path(
        "the paged attention kernel",
        lambda: [attention.run_kernel(query, key, value, fast_pages, params), *fast_pages.read(*slots)],
        lambda: [attention.run_torch(query, key, value, plain_pages, params), key, value],
        dtype,
    )


def _resize_pages(pages: Tensor, page_count: int) -> Tensor:
    resized_pages = pages.new_zeros(page_count, *pages.shape[1:])
    retained_count = min(page_count, len(pages))
    resized_pages[:retained_count] = pages[:retained_count]
    return resized_pages
