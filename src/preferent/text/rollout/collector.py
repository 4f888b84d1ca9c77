"""Sampling and scoring trajectories: the one code path of training, evaluation and `sample`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from preferent.common.signals import CallInterrupted
from preferent.data.records import Example
from preferent.distributed.runtime import Runtime
from preferent.errors import UserError
from preferent.rewards.episode import Episode
from preferent.text.config import DecodingConfig
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.tokenized_dataset import TokenizedDataset, TokenizedExample, extract_prompt
from preferent.text.data.tool_results import ToolResultEncoder
from preferent.text.generation.backend import GenerationBackend, SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.modeling.engine import Engine
from preferent.text.rollout.episode_metrics import (
    SUCCESS_METRIC,
    ToolFailureMonitor,
    compute_episode_metrics,
    compute_successes,
)
from preferent.text.rollout.episode_runner import run_episodes
from preferent.text.rollout.episode_state import EpisodeContext
from preferent.text.rollout.rewards import CompositeReward
from preferent.text.rollout.toolset import Toolset
from preferent.text.rollout.trajectory import RolloutGroup, Trajectory

_MAX_SILENT_TRUNCATED_FRACTION = 0.5

# The trajectories of one rank, by the index of their row.
type LocalGroups = dict[int, list[Trajectory]]


class RolloutCollector:
    """Every rank must make each call with the same arguments, and receives all groups.

    It holds no model, so that a caller can free one model before it loads the next.
    """

    def __init__(
        self,
        config: DecodingConfig,
        renderer: ChatRenderer,
        max_length: int,
        runtime: Runtime,
        reward: CompositeReward | None = None,
        toolset: Toolset | None = None,
    ) -> None:
        stop = (config.stop,) if isinstance(config.stop, str) else tuple(config.stop)
        self.sampling_params = SamplingParams(
            config.max_new_tokens, config.temperature, config.top_p, config.top_k, stop, max_length
        )
        self._renderer, self._runtime, self._reward = renderer, runtime, reward
        self._episode_context = toolset and EpisodeContext(
            toolset, renderer, ToolResultEncoder(renderer), max_length
        )
        self.uses_tools = toolset is not None
        self._failure_monitor = ToolFailureMonitor()
        # Applies to the first reward. None if episodes have no success rate.
        self._success_threshold = None
        if toolset and reward and reward.sources:
            self._success_threshold = toolset.get_success_threshold(reward.sources[0].is_learned)

    def build_backend(self, engine: Engine) -> GenerationBackend:
        return build_generation_backend(engine, self._renderer, self.sampling_params)

    def __call__(
        self,
        engine: Engine,
        data: Sequence[Example],
        rows: Sequence[TokenizedExample],
        group_size: int,
        seed: Sequence[int],
    ) -> list[RolloutGroup]:
        """Generate and score groups with a frozen model."""
        return self.score_groups(
            self.generate_groups(self.build_backend(engine), data, rows, group_size, seed)
        )

    def generate_groups(
        self,
        backend: GenerationBackend,
        data: Sequence[Example],
        rows: Sequence[TokenizedExample],
        group_size: int,
        seed: Sequence[int],
        environment_seed: Sequence[int] | None = None,
    ) -> list[RolloutGroup]:
        """Return an unscored group for each row. `seed` and the row's index in `data` seed its sampling.

        `environment_seed`, by default `seed`, seeds the global random generators for an environment's reset.
        """
        with self._runtime.distributed.broadcast_errors():
            try:
                local_groups = self.generate_local_groups(
                    backend, data, rows, group_size, seed, environment_seed
                )
            except UserError, CallInterrupted:
                self._runtime.join_pending_passes()
                raise
            self._runtime.join_pending_passes()
        return self.gather_groups(data, rows, local_groups)

    def generate_local_groups(
        self,
        backend: GenerationBackend,
        data: Sequence[Example],
        rows: Sequence[TokenizedExample],
        group_size: int,
        seed: Sequence[int],
        environment_seed: Sequence[int] | None = None,
    ) -> LocalGroups:
        """Sample this rank's rows. It has no collective, and may run on several threads at once."""
        local_indices = self._runtime.distributed.shard_items(range(len(rows)))
        local_rows = [rows[index] for index in local_indices]
        prompts = [row.tree[0].ids for row in local_rows]
        seeds = [[*seed, row.example_index] for row in local_rows]
        if self._episode_context:
            examples = [get_prompt_example(data, row) for row in local_rows]
            environment_seeds = [[*(environment_seed or seed), row.example_index] for row in local_rows]
            groups = run_episodes(
                self._episode_context, backend, examples, prompts, group_size, seeds, environment_seeds
            )
        else:
            groups = [
                list(map(Trajectory.from_completion, group))
                for group in backend.generate(prompts, group_size, seeds)
            ]
        return dict(zip(local_indices, groups, strict=True))

    def gather_groups(
        self, data: Sequence[Example], rows: Sequence[TokenizedExample], local_groups: LocalGroups
    ) -> list[RolloutGroup]:
        # Only the local episodes have their environments, and rewards shard the groups in the same way.
        groups = dict(self._runtime.distributed.all_gather_objects(list(local_groups.items()))) | local_groups
        return [
            RolloutGroup(get_prompt_example(data, row), row.tree[0].ids, groups[index])
            for index, row in enumerate(rows)
        ]

    def validate_tool_calls(self, groups: Sequence[RolloutGroup], is_last: bool) -> None:
        """Call with each batch of a run. Raises EnvError if every tool call fails."""
        self._failure_monitor.validate_batch(list_episodes(groups), is_last)

    def score_groups(self, groups: list[RolloutGroup]) -> list[RolloutGroup]:
        """Return `groups` with their scores, or unchanged if there is no reward."""
        if self._reward is None:
            return groups
        batch = self._reward([group.completion_group for group in groups])
        all_scores = dict(batch.scores)
        if self._success_threshold is not None:
            first_name = next((name for name in all_scores if name.startswith("reward/")), "reward")
            all_scores[SUCCESS_METRIC] = compute_successes(all_scores[first_name], self._success_threshold)
        return [
            replace(
                group,
                scores={name: scores[index] for name, scores in all_scores.items()},
                columns=batch.columns[index],
                metrics=batch.metrics,
            )
            for index, group in enumerate(groups)
        ]


def get_prompt_example(data: Sequence[Example], row: TokenizedExample) -> Example:
    """Return the example of `row`, with the prompt that the model completes."""
    example = data[row.example_index]
    return replace(example, prompt=extract_prompt(example))


def list_episodes(groups: Sequence[RolloutGroup]) -> list[Episode]:
    """Return the episodes of all groups, in order. Without tools there are none."""
    return [trajectory.episode for group in groups for trajectory in group.trajectories if trajectory.episode]


def compute_group_metrics(groups: Sequence[RolloutGroup]) -> dict[str, np.ndarray]:
    """Return each metric's values, (num_groups, group_size), with NaN for a missing score."""
    scores = {name: np.stack([group.scores[name] for group in groups]) for name in groups[0].scores}
    statistics = np.array(
        [
            [
                (trajectory.sampled_token_count, trajectory.entropy, trajectory.truncated)
                for trajectory in group.trajectories
            ]
            for group in groups
        ]
    )
    lengths, entropies, truncated_flags = np.moveaxis(statistics, -1, 0)
    metrics = scores | {"length": lengths, "entropy": entropies, "cut_share": truncated_flags}
    if episodes := list_episodes(groups):
        metrics |= {
            name: values.reshape(lengths.shape) for name, values in compute_episode_metrics(episodes).items()
        }
    return metrics


def get_truncation_warnings(truncated_fraction: float, params: SamplingParams) -> list[str]:
    """Return a warning if most completions were truncated."""
    if truncated_fraction <= _MAX_SILENT_TRUNCATED_FRACTION:
        return []
    amount = "All" if truncated_fraction == 1 else f"{truncated_fraction:.0%} of the"
    return [
        f"{amount} completions were truncated at the token limit. To let them finish, raise --max-new-tokens "
        f"(now {params.max_new_tokens}) and, if necessary, --max-length (now {params.max_length})."
    ]


def get_token_limit_notes(prompts: TokenizedDataset, max_new_tokens: int, context_length: int) -> list[str]:
    """Return a note if the length limit leaves some prompts fewer than `max_new_tokens` tokens."""
    remaining_lengths = prompts.max_length - np.asarray(prompts.lengths)
    reduced_limits = remaining_lengths[(remaining_lengths > 0) & (remaining_lengths < max_new_tokens)]
    if not len(reduced_limits):
        return []
    cause = "the model's context length" if prompts.max_length == context_length else "--max-length"
    return [
        f"{len(reduced_limits):,} of {len(prompts):,} prompts leave fewer tokens than --max-new-tokens "
        f"({max_new_tokens:,}) within {cause} ({prompts.max_length:,}); "
        f"the minimum is {reduced_limits.min():,}."
    ]
