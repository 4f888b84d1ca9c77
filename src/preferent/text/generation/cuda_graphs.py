"""Captures functions of static buffers as CUDA graphs, and replays them."""

import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from preferent.common.out_of_memory import is_out_of_memory

logger = logging.getLogger(__name__)


class GraphCache:
    """Graphs by key, in one memory pool. After a failed capture, every function runs eagerly."""

    def __init__(self, device: torch.device, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._device, self._has_captured = device, False
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Call when a tensor that the functions use has moved."""
        self._graphs.clear()

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        """Have the effect of one call of `function`, which must launch the same kernels for each `key`."""
        if graph := self._graphs.get(key):
            graph.replay()
            return
        # This call also compiles kernels and fills caches, which a capture cannot do.
        function()
        if self.is_enabled:
            self._capture_graph(key, function)

    def _capture_graph(self, key: Hashable, function: Callable[[], None]) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self._graphs.values()), None)
        try:
            # Other threads, such as a checkpoint writer, may use the device meanwhile.
            with (
                torch.cuda.device(self._device),
                torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
                _pause_garbage_collector(),
                nullcontext() if self._has_captured else _raise_on_synchronization(),
            ):
                function()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.is_enabled = False
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            logger.warning(f"Decoding without CUDA graphs, which is slower, since capturing failed: {cause}.")
        else:
            self._graphs[key], self._has_captured = graph, True


@contextmanager
def _raise_on_synchronization() -> Iterator[None]:
    """torch cannot recover from a capture that synchronized. This mode applies to every thread."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Destroying an older graph would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
