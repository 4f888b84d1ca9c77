"""The record of one episode, and the group of episodes that start from one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from preferent.common.arithmetic import ceil_div
from preferent.data.records import Example, Message
from preferent.rewards.completion_group import CompletionGroup
from preferent.rewards.episode import Episode
from preferent.text.data.prefix_tree import PrefixTree, TokenIds, TokenSequence, count_common_prefix
from preferent.text.generation.backend import FinishReason, SampledCompletion, format_display_text


@dataclass(frozen=True)
class Trajectory:
    """Everything that follows a prompt in one episode. A single assistant turn is the simplest case."""

    token_ids: TokenIds  # (num_tokens,), with the stop token
    loss_mask: NDArray[np.bool_]  # (num_tokens,), True where the policy sampled the token
    sampler_log_probs: np.ndarray  # (num_sampled_tokens,)
    entropy: float  # Mean per sampled token
    text: str  # Of all assistant turns, with the reasoning delimiters
    messages: tuple[Message, ...]
    finish_reason: FinishReason
    policy_version: int  # Optimizer steps taken by the weights that sampled it
    episode: Episode | None = None  # None without tools
    prompt_ids: TokenIds | None = None  # Replaces the group's, if an environment extended the prompt

    @classmethod
    def from_completion(cls, completion: SampledCompletion) -> Self:
        return cls(
            token_ids=completion.token_ids,
            loss_mask=np.ones(len(completion.token_ids), bool),
            sampler_log_probs=completion.log_probs,
            entropy=completion.entropy,
            text=completion.text,
            messages=(completion.message,),
            finish_reason=completion.finish_reason,
            policy_version=completion.policy_version,
        )

    @property
    def message(self) -> Message:
        """The final assistant message."""
        return self.messages[-1]

    @property
    def sampled_token_count(self) -> int:
        return len(self.sampler_log_probs)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def display_text(self) -> str:
        return format_display_text(self.text, self.finish_reason)

    def to_sequence(self, prompt_ids: TokenIds, completion_index: int) -> TokenSequence:
        prompt_ids = prompt_ids if self.prompt_ids is None else self.prompt_ids
        token_ids = np.concatenate([prompt_ids, self.token_ids]).astype(np.int32)
        loss_mask = np.concatenate([np.zeros(len(prompt_ids), bool), self.loss_mask])
        return TokenSequence(token_ids, loss_mask, completion_index)


@dataclass(frozen=True)
class RolloutGroup:
    """The trajectories of one prompt.

    `scores` maps "reward" and each "reward/NAME" to an array (group_size,). Reward functions logged `columns`
    (one value per trajectory) and `metrics` (for the whole batch).
    """

    example: Example
    prompt_ids: TokenIds
    trajectories: list[Trajectory]
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def completion_group(self) -> CompletionGroup:
        return CompletionGroup(
            self.example,
            [trajectory.text for trajectory in self.trajectories],
            [trajectory.token_ids.tolist() for trajectory in self.trajectories],
            [trajectory.message for trajectory in self.trajectories],
            [trajectory.truncated for trajectory in self.trajectories],
            [trajectory.episode for trajectory in self.trajectories if trajectory.episode],
        )

    def split_indices(self, indices: Sequence[int], token_budget: int) -> list[list[int]]:
        """Split `indices` into trees of about `token_budget` tokens, unless the prompt would then dominate.

        Trajectories that share their first turns stay together.
        """
        token_ids = {index: self.trajectories[index].token_ids for index in indices}
        order = sorted(indices, key=lambda index: token_ids[index].tobytes())
        shared_count = sum(
            count_common_prefix(token_ids[first], token_ids[second]) for first, second in pairwise(order)
        )
        token_count = sum(map(len, token_ids.values())) - shared_count
        prompt_length = len(self.prompt_ids)
        chunk_count = min(
            ceil_div(token_count, max(token_budget - prompt_length, prompt_length, 1)), len(indices)
        )
        return [sorted(chunk.tolist()) for chunk in np.array_split(order, chunk_count)]

    def build_tree(self, indices: Sequence[int] | None = None) -> PrefixTree:
        """Return the prefix tree of the trajectories at `indices`, by default all."""
        selected = self.trajectories if indices is None else [self.trajectories[index] for index in indices]
        return [trajectory.to_sequence(self.prompt_ids, index) for index, trajectory in enumerate(selected)]
