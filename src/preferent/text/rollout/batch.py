"""A scored rollout as training input. `num_tokens` counts the sampled tokens of a micro-batch, in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from preferent.kernels.host_transfer import copy_to_device
from preferent.kernels.segment_sum import compute_segment_sums
from preferent.objectives.kl import estimate_kl
from preferent.objectives.policy_gradient import MAX_IMPORTANCE_WEIGHT, compute_importance_weights
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.prefix_tree import PrefixTree, TokenSequence, count_tree_tokens
from preferent.text.modeling.engine import Engine
from preferent.text.rollout.trajectory import RolloutGroup

_PER_TOKEN_FIELDS = (
    "sampler_log_probs", "reference_log_probs", "old_log_probs", "old_values", "token_advantages",
    "returns", "teacher_outputs",
)  # fmt: skip


@dataclass
class RolloutMicroBatch:
    """The completions of one forward pass, reused by every update on the same rollout.

    No method synchronizes with the device.
    """

    sequences: list[TokenSequence]
    lengths: list[int]  # Sampled tokens per completion
    scores: Tensor  # (num_completions,), from `OnlineJob.compute_advantages`
    rollout_token_count: int  # Over all scored completions of all ranks
    rollout_completion_count: int
    # Each of the following is (num_tokens, ...).
    sampler_log_probs: Tensor | None = None  # None if the sampler is the trainer's own model
    reference_log_probs: Tensor | None = None  # None if the KL coefficient is 0
    old_log_probs: Tensor | None = None  # Of the policy before the first update
    old_values: Tensor | None = None  # PPO sets this and the next two
    token_advantages: Tensor | None = None
    returns: Tensor | None = None
    teacher_outputs: Tensor | None = None  # For distillation

    @cached_property
    def length_tensor(self) -> Tensor:
        """`lengths` on the device, (num_completions,)."""
        return copy_to_device(self.lengths, self.scores.device)

    def repeat_per_token(self, values: Tensor) -> Tensor:
        """(num_completions,) -> (num_tokens,)."""
        return values.repeat_interleave(self.length_tensor, output_size=sum(self.lengths))

    def sum_per_completion(self, values: Tensor) -> Tensor:
        """(num_tokens,) -> (num_completions,)."""
        return compute_segment_sums(values, self.lengths)

    def record_old_log_probs(self, log_probs: Tensor) -> Tensor:
        """Return `old_log_probs`. The first update sets them to `log_probs`, which saves a forward pass."""
        if self.old_log_probs is None:
            self.old_log_probs = log_probs.detach()
        return self.old_log_probs

    def compute_reference_log_ratio(self, log_probs: Tensor) -> Tensor:
        """Return `log_probs` minus the reference's, (num_tokens,), or zeros without a reference."""
        return log_probs - (log_probs if self.reference_log_probs is None else self.reference_log_probs)

    def apply_importance_weights(self, token_losses: Tensor) -> Tensor:
        """Correct `token_losses` for a sampler that differs from the policy of `old_log_probs`."""
        if self.sampler_log_probs is None:
            return token_losses
        assert self.old_log_probs is not None
        return token_losses * compute_importance_weights(self.old_log_probs, self.sampler_log_probs)

    def compute_mismatch_sums(self) -> dict[str, Tensor]:
        """Return measures of the difference between sampler and trainer, each summed over the tokens."""
        if self.sampler_log_probs is None or self.old_log_probs is None:
            return {}
        log_ratio = self.old_log_probs - self.sampler_log_probs
        return {
            "sampler_kl": estimate_kl(log_ratio).sum(),
            "sampler_log_prob_error": log_ratio.abs().sum(),
            "truncated_weight_share": (log_ratio.exp() > MAX_IMPORTANCE_WEIGHT).sum(),
        }

    def split(self, token_budget: int) -> list[RolloutMicroBatch]:
        """Halve the micro-batch until each part fits `token_budget`, or has one completion."""
        if len(self.sequences) == 1 or count_tree_tokens(self.sequences) <= token_budget:
            return [self]
        middle = len(self.sequences) // 2
        halves = self._select(0, middle), self._select(middle, len(self.sequences))
        return [part for half in halves for part in half.split(token_budget)]

    def _select(self, start: int, stop: int) -> RolloutMicroBatch:
        tokens = slice(sum(self.lengths[:start]), sum(self.lengths[:stop]))
        tensors = {name: getattr(self, name) for name in _PER_TOKEN_FIELDS}
        return replace(
            self,
            sequences=self.sequences[start:stop],
            lengths=self.lengths[start:stop],
            scores=self.scores[start:stop],
            **{name: values[tokens] for name, values in tensors.items() if values is not None},
        )


@dataclass
class RolloutBatch:
    """One rollout. `micro_batches` are this rank's, and the other fields cover all ranks."""

    micro_batches: list[RolloutMicroBatch]
    trees: list[PrefixTree]  # Those that are trained on
    scores: Tensor  # (num_groups, group_size), from `OnlineJob.compute_advantages`
    token_count: int  # Over all scored completions
    token_budget: int
    metrics: dict[str, float] = field(default_factory=dict)  # Logged with each update

    @cached_property
    def trained_token_count(self) -> int:
        return sum(int(sequence.scored.sum()) for tree in self.trees for sequence in tree)

    def limit_token_budget(self, token_budget: int) -> None:
        """Split the micro-batches if `token_budget` has fallen. Their tensors keep their values."""
        if token_budget < self.token_budget:
            self.token_budget = token_budget
            self.micro_batches = [part for batch in self.micro_batches for part in batch.split(token_budget)]


def build_rollout_batch(
    groups: Sequence[RolloutGroup],
    scores: Tensor,
    is_scored: np.ndarray,
    has_gradient: Callable[[Tensor], bool],
    batcher: MicroBatcher,
    engine: Engine,
    is_off_policy: bool = False,
) -> RolloutBatch:
    """Batch the completions that `is_scored` marks. It and `scores` are (num_groups, group_size).

    A group for whose scores `has_gradient` is false is skipped, but counts in the loss's denominators.
    With `is_off_policy`, the micro-batches hold the sampler's log-probs.
    """
    trees: list[PrefixTree] = []
    tree_scores: list[Tensor] = []
    tree_log_probs: list[np.ndarray] = []
    token_count, completion_count = 0, int(is_scored.sum())
    for group, group_scores, group_mask in zip(groups, scores, is_scored, strict=True):
        indices = np.flatnonzero(group_mask).tolist()
        token_count += sum(group.trajectories[index].sampled_token_count for index in indices)
        if indices and has_gradient(group_scores[indices]):
            for chunk in group.split_indices(indices, batcher.token_budget):
                trees.append(group.build_tree(chunk))
                tree_scores.append(group_scores[chunk])
                log_probs = [group.trajectories[index].sampler_log_probs for index in chunk]
                tree_log_probs.append(np.concatenate(log_probs))

    micro_batches = []
    for tree_indices in batcher.micro_batches(engine, trees):
        sequences = [sequence for index in tree_indices for sequence in trees[index]]
        micro_batch = RolloutMicroBatch(
            sequences=sequences,
            lengths=[int(sequence.scored.sum()) for sequence in sequences],
            scores=copy_to_device(torch.cat([tree_scores[index] for index in tree_indices]), engine.device),
            rollout_token_count=token_count,
            rollout_completion_count=completion_count,
        )
        if is_off_policy:
            sampler_log_probs = np.concatenate([tree_log_probs[index] for index in tree_indices])
            micro_batch.sampler_log_probs = copy_to_device(sampler_log_probs, engine.device, torch.float32)
        micro_batches.append(micro_batch)
    return RolloutBatch(micro_batches, trees, scores, token_count, batcher.token_budget)
