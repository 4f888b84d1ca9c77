"""Held-out metrics of episodes with tools, and their records in `summary.json`."""

from collections.abc import Sequence
from math import comb
from typing import Any

import numpy as np

from preferent.common import statistics
from preferent.common.statistics import Estimate
from preferent.data.media import describe_content
from preferent.rewards.completion_group import CompletionGroup
from preferent.rewards.episode import Episode
from preferent.runs.summary import format_estimate
from preferent.text.rollout.episode_metrics import SUCCESS_METRIC, compute_episode_metrics

METRIC_NAMES = {SUCCESS_METRIC, *compute_episode_metrics([])}


def compute_pass_at_k(successes: np.ndarray, k: int) -> np.ndarray:
    """Return each prompt's unbiased estimate of pass@k (Chen et al., 2021), or NaN below k scored episodes.

    `successes` is (num_prompts, group_size), with NaN for an unscored episode.
    """
    counts = zip((~np.isnan(successes)).sum(1).tolist(), (successes == 0).sum(1).tolist(), strict=True)
    return np.array(
        [1 - comb(failures, k) / comb(total, k) if total >= k else np.nan for total, failures in counts]
    )


def estimate_agent_metrics(
    episodes: Sequence[Sequence[Episode]],
    successes: Sequence[np.ndarray] | None,
    clusters: np.ndarray,
    suffix: str,
) -> dict[str, Estimate]:
    """`episodes` and `successes` hold the baseline's, whose metrics get `suffix`, and then the model's.

    `clusters` and each array of `successes` are (num_prompts, group_size), and `episodes` are in that order.
    """
    estimates = _estimate_success_rates(successes[0], successes[1], clusters, suffix) if successes else {}
    baseline_metrics, model_metrics = map(compute_episode_metrics, episodes)
    for name, values in model_metrics.items():
        if "/" in name and not (values.any() or baseline_metrics[name].any()):
            continue
        for key, sample in ((name + suffix, baseline_metrics[name]), (name, values)):
            if name == "turn_limit_share" or not sample.any():
                estimates[key] = statistics.estimate_rate(sample, clusters.ravel())
            else:
                estimates[key] = statistics.estimate_mean(
                    sample, clusters.ravel(), bounds=statistics.NON_NEGATIVE
                )
    return estimates


def _estimate_success_rates(
    baseline: np.ndarray, model: np.ndarray, clusters: np.ndarray, suffix: str
) -> dict[str, Estimate]:
    estimates = {}

    def add_rate(name: str, outcomes: np.ndarray, outcome_clusters: np.ndarray) -> None:
        if (is_scored := ~np.isnan(outcomes)).any():
            estimates[name] = statistics.estimate_rate(outcomes[is_scored], outcome_clusters[is_scored])

    add_rate(f"success_rate{suffix}", baseline, clusters)
    add_rate("success_rate", model, clusters)
    if (is_scored := ~np.isnan(model - baseline)).any():
        estimates["success_rate_gain"] = statistics.estimate_mean_gain(
            model[is_scored], baseline[is_scored], clusters[is_scored]
        )
    group_size = clusters.shape[1]
    for k in sorted({group_size, *(2**power for power in range(group_size.bit_length()))} - {1}):
        add_rate(f"pass@{k}{suffix}", compute_pass_at_k(baseline, k), clusters[:, 0])
        add_rate(f"pass@{k}", compute_pass_at_k(model, k), clusters[:, 0])
    return estimates


def describe_success_rates(estimates: dict[str, Any], suffix: str) -> str:
    """Return a sentence for the verdict, with a leading space, or an empty string without success rates."""
    if "success_rate_gain" not in estimates:
        return ""
    before, after = estimates[f"success_rate{suffix}"][0], estimates["success_rate"][0]
    gain = format_estimate(*estimates["success_rate_gain"])
    return f" The success rate went from {before:.1%} to {after:.1%}, a gain of {gain}."


def describe_tool_failures(episodes: Sequence[Episode]) -> str:
    """Return a sentence for the verdict, with a leading space, if no tool call succeeded."""
    if any(episode.tool_call_count > len(episode.tool_errors) for episode in episodes):
        return ""
    if errors := [error for episode in episodes for error in episode.tool_errors]:
        return f" Every tool call of the model failed (first: {errors[0].kind})."
    return " The model made no tool call."


def describe_example(group: CompletionGroup, index: int, reward: float, side: str) -> dict[str, Any]:
    """Return the entries of a summary's example for one episode. `side` is "before" or "after"."""
    episode, truncated = group.episodes[index], group.get_truncated()[index]
    prompt = [
        message | {"content": describe_content(message["content"])}  # type: ignore[index, operator]
        for message in group.get_prompts()[index]
    ]
    record = {"prompt": prompt, "reward": None if np.isnan(reward) else float(reward), "truncated": truncated}
    return {side: episode.format_transcript(), f"{side}_episode": record | episode.to_dict()}
