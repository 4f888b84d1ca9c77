"""Splits work into micro-batches under a token budget, and shards them across the ranks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from preferent.common.out_of_memory import is_out_of_memory
from preferent.common.progress import iterate_batches
from preferent.data.writer import write_jsonl
from preferent.distributed.runtime import Runtime
from preferent.text.data.prefix_tree import PrefixTree, count_tree_tokens, split_by_budget

CPU_TOKEN_BUDGET = 1024
ACCELERATOR_TOKEN_BUDGET = 8192
TREES_PER_PROGRESS_UPDATE = 64  # per rank

# Maps trees to a tensor of shape (num_completions, ...).
CompletionFunction = Callable[[list[PrefixTree]], Tensor]


class BatchLayout(Protocol):
    """What batching needs to know about an `Engine`: whether it packs sequences or pads them."""

    @property
    def is_packed(self) -> bool: ...


class MicroBatcher:
    """A micro-batch is a list of indices. Without a `token_budget`, the device determines it.

    `largest_token_count` and `local_count` describe the latest call of `micro_batches`.
    """

    def __init__(self, runtime: Runtime, token_budget: int | None = None) -> None:
        self.runtime = runtime
        default_budget = CPU_TOKEN_BUDGET if runtime.device_config.is_cpu else ACCELERATOR_TOKEN_BUDGET
        self.token_budget = token_budget or default_budget
        self.is_budget_explicit = token_budget is not None
        self.largest_token_count = self.local_count = 0

    def micro_batches(self, engine: BatchLayout, trees: Sequence[PrefixTree]) -> Sequence[list[int]]:
        """Return this rank's micro-batches, as indices into `trees`."""
        micro_batches = self.runtime.distributed.shard_items(self._split_trees(engine, trees))
        token_counts = (
            _count_tokens(engine, [trees[index] for index in indices]) for indices in micro_batches
        )
        self.largest_token_count, self.local_count = max(token_counts, default=0), len(micro_batches)
        return micro_batches

    def _split_trees(self, engine: BatchLayout, trees: Sequence[PrefixTree]) -> list[list[int]]:
        if engine.is_packed:
            token_counts = [count_tree_tokens(tree) for tree in trees]
            return split_by_budget(token_counts, self.token_budget, self.runtime.distributed.world_size)
        max_lengths = [max(len(sequence.ids) for sequence in tree) for tree in trees]
        return self.group_by_length(max_lengths, [len(tree) for tree in trees])

    def group_by_length(self, max_lengths: Sequence[int], sequence_counts: Sequence[int]) -> list[list[int]]:
        """Return the micro-batches of all ranks, for items whose sequences are padded to the longest.

        Item `i` has `sequence_counts[i]` sequences of at most `max_lengths[i]` tokens.
        """
        micro_batches: list[list[int]] = []
        padded_length = sequence_count = 0
        for index in sorted(range(len(sequence_counts)), key=lambda index: -max_lengths[index]):
            sequence_count += sequence_counts[index]
            if micro_batches and sequence_count * padded_length <= self.token_budget:
                micro_batches[-1].append(index)
            else:
                micro_batches.append([index])
                padded_length, sequence_count = max_lengths[index], sequence_counts[index]
        return micro_batches

    def map_micro_batches[Result](
        self, function: Callable[[list[int]], Iterable[Result]], micro_batches: Sequence[list[int]]
    ) -> list[Result]:
        """Shard `micro_batches` across the ranks, and return all results on every rank, in index order.

        `function` returns one picklable result for each index of a micro-batch.
        """
        local_results = [
            item
            for indices, results in self._run_local_batches(function, micro_batches)
            for item in zip(indices, results, strict=True)
        ]
        return self._gather_results(local_results)

    def _run_local_batches[Output](
        self, function: Callable[[list[int]], Output], micro_batches: Sequence[list[int]]
    ) -> Iterator[tuple[list[int], Output]]:
        """A micro-batch that runs out of memory is halved, unless other ranks take part in its pass."""
        pending = deque(self.runtime.distributed.shard_items(micro_batches))
        while pending:
            indices = pending.popleft()
            try:
                output = function(indices)
            except Exception as error:
                if not is_out_of_memory(error) or len(indices) == 1 or self.runtime.fsdp_model:
                    raise
                pending.extendleft([indices[len(indices) // 2 :], indices[: len(indices) // 2]])
            else:
                yield indices, output

    def _gather_results[Result](self, local_results: list[tuple[int, Result]]) -> list[Result]:
        self.runtime.join_pending_passes()
        indexed_results = self.runtime.distributed.all_gather_objects(local_results)
        return [result for _, result in sorted(indexed_results, key=itemgetter(0))]

    @torch.no_grad()
    def map_completions(
        self, engine: BatchLayout, function: CompletionFunction, trees: Sequence[PrefixTree]
    ) -> list[np.ndarray]:
        """Return, on every rank, the (num_completions, ...) output of `function` for each tree."""
        # Every micro-batch is launched before the first is read, so that the device is never idle.
        outputs = list(
            self._run_local_batches(
                lambda indices: function([trees[index] for index in indices]),
                self._split_trees(engine, trees),
            )
        )
        local_results: list[tuple[int, np.ndarray]] = []
        for indices, values in outputs:
            chunks = values.cpu().split([trees[index][-1].completion_index + 1 for index in indices])
            local_results += zip(indices, (chunk.numpy().copy() for chunk in chunks), strict=True)
        return self._gather_results(local_results)

    def map_completions_with_progress(
        self, engine: BatchLayout, function: CompletionFunction, trees: Sequence[PrefixTree]
    ) -> list[np.ndarray]:
        """Call `map_completions` on chunks of `trees`, with a progress bar."""
        chunk_size = TREES_PER_PROGRESS_UPDATE * self.runtime.distributed.world_size
        values = []
        for chunk in iterate_batches("Evaluating", trees, chunk_size):
            values += self.map_completions(engine, function, chunk)
        return values

    def write_rows(self, path: str | Path, rows: Iterator[dict[str, Any]]) -> Path:
        """Write `rows` as JSONL on rank 0. Every rank consumes `rows`, which may run collectives."""
        if self.runtime.distributed.is_main:
            write_jsonl(path, rows)
        else:
            deque(rows, maxlen=0)
        self.runtime.distributed.barrier()
        return Path(path).expanduser()


def _count_tokens(engine: BatchLayout, trees: Sequence[PrefixTree]) -> int:
    """Return what one micro-batch counts against the token budget."""
    if engine.is_packed:
        return sum(map(count_tree_tokens, trees))
    lengths = [len(sequence.ids) for tree in trees for sequence in tree]
    return len(lengths) * max(lengths)
