"""Evaluates a policy trained on a reward: its reward gain and its KL divergence on held-out prompts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from preferent.common import statistics
from preferent.common.arithmetic import ceil_div
from preferent.common.formatting import format_count
from preferent.common.progress import iterate_batches
from preferent.runs.summary import EvaluationResult, format_change, format_estimate
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.data.splits import DatasetSplits
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.evaluation import agent_metrics, degeneration
from preferent.text.evaluation.degeneration import LogProbs
from preferent.text.evaluation.held_out_rows import record_reward_results
from preferent.text.evaluation.model_pair import ModelPair
from preferent.text.evaluation.policy_comparison import EXAMPLE_COUNT, describe_prompt
from preferent.text.modeling.engine import Engine, count_completion_tokens
from preferent.text.rollout.collector import RolloutCollector, compute_group_metrics, list_episodes
from preferent.text.rollout.episode_metrics import SUCCESS_METRIC
from preferent.text.rollout.trajectory import RolloutGroup

TARGET_COMPLETION_COUNT, MAX_GROUP_SIZE = 128, 8
MIN_EPISODE_GROUP_SIZE = 4  # For pass@k
GENERATION_BATCH_SIZE = 256  # completions
MAX_REFERENCE_SAMPLES = 64


class SampleComparison(NamedTuple):
    """The held-out samples of the initial and the trained model, and their metrics."""

    groups_before: list[RolloutGroup]
    groups_after: list[RolloutGroup]
    clusters: np.ndarray  # (num_prompts, group_size)
    estimates: dict[str, statistics.Estimate]
    examples: list[dict[str, Any]]
    reference_sample_log_probs: LogProbs


@torch.no_grad()
def compare_samples(
    collector: RolloutCollector,
    rows: list[TokenizedExample],
    dataset: DatasetSplits,
    models: ModelPair,
    batcher: MicroBatcher,
    renderer: ChatRenderer,
    seed: int,
    add_scores: Callable[[Engine, list[RolloutGroup]], list[RolloutGroup]] = lambda _, groups: groups,
) -> SampleComparison:
    """Both `models` sample with common random numbers, which reduces the variance of their difference.

    `add_scores` may give the groups scores that depend on the model that sampled them.
    """
    group_size = min(ceil_div(TARGET_COMPLETION_COUNT, len(rows)), MAX_GROUP_SIZE)
    if collector.uses_tools:
        group_size = max(group_size, MIN_EPISODE_GROUP_SIZE)
    dtype, temperature = models.runtime.device_config.dtype, collector.sampling_params.temperature

    def collect_groups(engine: Engine) -> list[RolloutGroup]:
        groups: list[RolloutGroup] = []
        for batch in iterate_batches("Sampling", rows, GENERATION_BATCH_SIZE // group_size):
            groups += add_scores(
                engine, collector(engine, dataset.eval_data, batch, group_size, [seed, 0, 0])
            )
        return groups

    def compute_log_probs(engine: Engine, trees: list[PrefixTree], temperature: float = 1.0) -> np.ndarray:
        function = partial(engine.log_probabilities, temperature=temperature)
        return np.concatenate(batcher.map_completions_with_progress(engine, function, trees))

    # Each model scores the other's samples, and only one is in memory at a time.
    groups_before = collect_groups(models.load_initial(dtype))
    reference_trees = [group.build_tree([0]) for group in groups_before[:MAX_REFERENCE_SAMPLES]]
    engine = models.load_trained(dtype)
    groups_after = collect_groups(engine)
    chunks = [group.split_indices(range(group_size), batcher.token_budget) for group in groups_after]
    policy_trees = [
        group.build_tree(indices)
        for group, group_chunks in zip(groups_after, chunks, strict=True)
        for indices in group_chunks
    ]
    policy_log_probs = compute_log_probs(engine, policy_trees, temperature)
    reference_sample_log_probs_after = compute_log_probs(engine, reference_trees)
    del engine
    engine = models.load_initial(dtype)
    # The members of a row are in the order of their chunks, which no statistic depends on.
    kl = (policy_log_probs - compute_log_probs(engine, policy_trees, temperature)).reshape(-1, group_size)
    reference_sample_log_probs = LogProbs(
        compute_log_probs(engine, reference_trees),
        reference_sample_log_probs_after,
        np.array(count_completion_tokens(reference_trees)),
        dataset.held_out_prompt_keys[:MAX_REFERENCE_SAMPLES],
    )

    clusters = np.repeat(dataset.held_out_prompt_keys[:, None], group_size, 1)
    estimates = _estimate_metrics(
        compute_group_metrics(groups_before), compute_group_metrics(groups_after), kl, clusters
    )
    if collector.uses_tools:
        estimates |= _estimate_agent_metrics(groups_before, groups_after, clusters)
    examples = [
        describe_prompt(before.example, row, renderer.tokenizer)
        | _describe_example(before, "before")
        | _describe_example(after, "after")
        for row, before, after in zip(rows[:EXAMPLE_COUNT], groups_before, groups_after, strict=False)
    ]
    return SampleComparison(
        groups_before, groups_after, clusters, estimates, examples, reference_sample_log_probs
    )


def evaluate_reward_gain(
    collector: RolloutCollector,
    rows: list[TokenizedExample],
    dataset: DatasetSplits,
    models: ModelPair,
    batcher: MicroBatcher,
    renderer: ChatRenderer,
    seed: int,
) -> EvaluationResult:
    comparison = compare_samples(collector, rows, dataset, models, batcher, renderer, seed)
    groups_before, groups_after, _, estimates, examples, _ = comparison
    details = {"examples": examples}
    if "reward_gain" not in estimates:
        reason = "the reward scored no held-out prompt for both models."
        return EvaluationResult(False, reason, dict(estimates), details)
    change = format_change(estimates["reward_before"].value, estimates["reward"].value)
    reason = (
        f"the training reward of held-out completions went {change}, a gain of "
        f"{format_estimate(*estimates['reward_gain'])} on {format_count(len(rows), 'prompt')}, "
        f"at a KL of {estimates['kl'].value:.3g}.{agent_metrics.describe_success_rates(estimates, '_before')}"
    )
    result = EvaluationResult(estimates["reward_gain"].low > 0, reason, dict(estimates), details)
    if collector.uses_tools:
        result.reason += agent_metrics.describe_tool_failures(list_episodes(groups_after))
    result.held_out = record_reward_results(dataset, groups_before, groups_after)
    return check_verdict(result, comparison)


def _estimate_metrics(
    before: dict[str, np.ndarray], after: dict[str, np.ndarray], kl: np.ndarray, clusters: np.ndarray
) -> dict[str, statistics.Estimate]:
    """Every array is (num_prompts, group_size), with NaN for a missing score."""
    estimates = {}
    for name in after:
        if name in agent_metrics.METRIC_NAMES:
            continue
        for key, values in ((f"{name}_before", before.get(name)), (name, after[name])):
            if values is not None and (is_scored := ~np.isnan(values)).any():
                estimates[key] = statistics.estimate_bounded_mean(values[is_scored], clusters[is_scored])
        if name == "reward":
            if (is_scored := ~np.isnan(after[name] - before[name])).any():
                estimates["reward_gain"] = statistics.estimate_mean_gain(
                    after[name][is_scored], before[name][is_scored], clusters[is_scored]
                )
            estimates["kl"] = statistics.estimate_mean(
                kl.ravel(), clusters.ravel(), bounds=statistics.NON_NEGATIVE
            )
    return estimates


def _estimate_agent_metrics(
    groups_before: list[RolloutGroup], groups_after: list[RolloutGroup], clusters: np.ndarray
) -> dict[str, statistics.Estimate]:
    sides = groups_before, groups_after
    successes = None
    if SUCCESS_METRIC in groups_after[0].scores:
        successes = [np.stack([group.scores[SUCCESS_METRIC] for group in groups]) for groups in sides]
    return agent_metrics.estimate_agent_metrics(
        list(map(list_episodes, sides)), successes, clusters, "_before"
    )


def _describe_example(group: RolloutGroup, side: str) -> dict[str, Any]:
    if group.trajectories[0].episode:
        reward = group.scores["reward"][0] if "reward" in group.scores else np.nan
        return agent_metrics.describe_example(group.completion_group, 0, reward, side)
    return {side: group.trajectories[0].display_text}


def check_verdict(
    result: EvaluationResult, comparison: SampleComparison, has_teacher: bool = False
) -> EvaluationResult:
    """Withhold "Better" after a collapse or a negligible change.

    A teacher may correctly move the model far from what it sampled at first, so that is then no collapse.
    """
    groups_before, groups_after, _, _, _, reference_sample_log_probs = comparison
    clusters = comparison.clusters.ravel()
    completions_before, completions_after = _get_completions(groups_before), _get_completions(groups_after)
    is_unchanged = np.array(
        [
            np.array_equal(before.token_ids, after.token_ids)
            for group_before, group_after in zip(groups_before, groups_after, strict=True)
            for before, after in zip(group_before.trajectories, group_after.trajectories, strict=True)
        ]
    )
    result = degeneration.check_change_size(result, reference_sample_log_probs, is_unchanged)
    if not has_teacher:
        result = degeneration.check_reference_likelihood(result, reference_sample_log_probs)
    baseline_rate = degeneration.find_degenerate(completions_before, clusters).mean()
    is_degenerate = degeneration.find_degenerate(completions_after, clusters)
    return degeneration.check_degenerate_text(result, is_degenerate, clusters, baseline_rate)


def _get_completions(groups: list[RolloutGroup]) -> list[degeneration.Completion]:
    return [
        completion for group in groups for completion in degeneration.list_completions(group.completion_group)
    ]
