"""The reference model's log-probs on a fixed dataset, computed once and cached in the run directory.

They are computed in the micro-batches of the first epoch, because in bf16 the other trees of a micro-batch
change a log-prob by more than an optimizer step does. No second model is held in memory.
"""

from collections.abc import Callable, Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from preferent.common.progress import track_progress
from preferent.kernels.host_transfer import copy_to_device
from preferent.runs.batch_sampler import BatchSampler
from preferent.runs.run_directory import RunDirectory
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.data.tokenized_dataset import TokenizedDataset
from preferent.text.modeling.engine import Engine


class ReferenceLogProbCache:
    """One log-prob per completion of `dataset`, stored in `name`.safetensors.

    `get_trees` maps row indices to the trees to score, by default those of the rows themselves.
    """

    def __init__(
        self,
        dataset: TokenizedDataset,
        name: str = "reference",
        get_trees: Callable[[Sequence[int]], list[PrefixTree]] | None = None,
    ) -> None:
        self._name = name
        self._get_trees = get_trees or dataset.get_trees
        self._row_offsets = np.concatenate([[0], np.cumsum(dataset.completion_counts)])
        self._log_probs = np.full(self._row_offsets[-1], np.nan, np.float32)
        # A cached log-prob is valid only for the tokens that it was computed on. 0 marks a missing row.
        self._token_digests = np.zeros(len(dataset), np.int64)

    def populate(
        self, engine: Engine, batcher: MicroBatcher, batch_sampler: BatchSampler, run: RunDirectory
    ) -> None:
        """Load the cache, and compute the missing rows with `engine`, which must have its initial weights."""
        self.load_state_dict(run.load_tensors(self._name))
        step_count = min(run.total_steps, batch_sampler.steps_per_epoch)
        batches = (batch_sampler(step) for step in range(1, step_count + 1))
        missing_batches = [row_indices for row_indices in batches if not self._is_cached(row_indices)]
        run.distributed.barrier()  # All ranks must have read the file before rank 0 replaces it.
        try:
            with track_progress("Reference log-probs", len(missing_batches)) as advance:
                for row_indices in missing_batches:
                    trees = self._get_trees(row_indices)
                    log_probs = batcher.map_completions(engine, engine.log_probabilities, trees)
                    self._log_probs[self._get_completion_indices(row_indices)] = np.concatenate(log_probs)
                    self._token_digests[row_indices] = _hash_trees(trees)
                    advance()
        finally:
            if missing_batches:
                run.save_tensors(self._name, self.state_dict())

    def get_log_probs(self, row_indices: Sequence[int], device: torch.device) -> Tensor:
        """Return a (num_completions,) tensor for the completions of these rows, in order."""
        return copy_to_device(self._log_probs[self._get_completion_indices(row_indices)], device)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "values": torch.from_numpy(self._log_probs),
            "token_digests": torch.from_numpy(self._token_digests),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Ignore a `state` for a dataset of another size, or from format version 1, which has no digests."""
        has_digests = len(state.get("token_digests", ())) == len(self._token_digests)
        if has_digests and len(state["values"]) == len(self._log_probs):
            self._log_probs[:] = state["values"].numpy()
            self._token_digests[:] = state["token_digests"].numpy()

    def _is_cached(self, row_indices: list[int]) -> bool:
        digests = self._token_digests[row_indices]
        return bool(digests.all()) and digests.tolist() == _hash_trees(self._get_trees(row_indices))

    def _get_completion_indices(self, row_indices: Sequence[int]) -> np.ndarray:
        offsets = self._row_offsets
        return np.concatenate([np.arange(offsets[index], offsets[index + 1]) for index in row_indices])


def _hash_trees(trees: Sequence[PrefixTree]) -> list[int]:
    """Return a signed 64-bit digest of each tree's token ids and loss mask."""
    contents = (
        b"".join(sequence.ids.tobytes() + sequence.scored.tobytes() for sequence in tree) for tree in trees
    )
    return [int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True) for content in contents]
