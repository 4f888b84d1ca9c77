"""Reference-counted indices into a pool that grows on demand."""

from collections.abc import Callable, Iterable

# Padding rows and finished rows write here, so it is never allocated.
SCRATCH_BLOCK = 0
_GROWTH_FACTOR = 1.5


class BlockAllocator:
    """`resize_pool(block_count)` reallocates the storage. `max_count` is a budget that callers check."""

    def __init__(self, max_count: int, resize_pool: Callable[[int], None]) -> None:
        self._max_count, self._resize_pool = max_count, resize_pool
        self._reference_counts = [1]  # The scratch block.
        self._free_blocks: list[int] = []
        self._pool_size = 0

    @property
    def used_count(self) -> int:
        return len(self._reference_counts) - len(self._free_blocks) - 1

    def can_allocate(self, count: int) -> bool:
        return self.used_count + count <= self._max_count

    def allocate(self, count: int) -> list[int]:
        """The blocks have no storage until `grow_pool` is called."""
        for _ in range(count - len(self._free_blocks)):
            self._free_blocks.append(len(self._reference_counts))
            self._reference_counts.append(0)
        return self.share([self._free_blocks.pop() for _ in range(count)])

    def grow_pool(self, headroom: int = 0) -> None:
        """Give every allocated block its storage. A pool that must grow also takes `headroom` more blocks."""
        if self._pool_size < (required_size := len(self._reference_counts)):
            preferred_size = max(required_size + headroom, int(_GROWTH_FACTOR * self._pool_size))
            self._pool_size = max(required_size, min(preferred_size, self._max_count + 1))
            self._resize_pool(self._pool_size)

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._reference_counts[block] += 1
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._reference_counts[block] -= 1
            if not self._reference_counts[block]:
                self._free_blocks.append(block)
