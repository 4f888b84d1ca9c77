"""A rollout's metrics, and what reward functions pass to `log_metric` and `log_extra` during training."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from preferent.common import atomic_io
from preferent.text.rollout.collector import compute_group_metrics
from preferent.text.rollout.rubric_reward import RUBRIC_NAME
from preferent.text.rollout.trajectory import RolloutGroup

# A reward function's `log_metric` must not overwrite these, which the loop and the methods log.
_RESERVED_METRICS = {"step", "loss", "grad_norm", "lr", "seconds", "reward", "kl", "beta", "equal_groups"}
_RESERVED_METRICS |= {"clipped_share", "value_loss", "update_kl", "pretrain_loss", "teacher_kl", "staleness"}
_RESERVED_METRICS |= {"sampler_kl", "sampler_log_prob_error", "truncated_weight_share"}
_RESERVED_METRICS |= {"tokens_per_second", "peak_memory_gib", "mfu"}


def compute_rollout_metrics(groups: Sequence[RolloutGroup]) -> dict[str, float]:
    """Return the mean of each group metric that has a value, and the metrics that the rewards logged."""
    values_by_name = compute_group_metrics(groups)
    metrics = {
        name: float(np.nanmean(values))
        for name, values in values_by_name.items()
        if not np.isnan(values).all()
    }
    if "reward" in metrics:
        rewards = values_by_name["reward"]
        # After the subtraction, equal rewards give exactly 0.
        metrics["reward_std"] = float(np.nanstd(rewards - np.nanmax(rewards)))
    return metrics | {
        f"log_metric/{name}" if name in _RESERVED_METRICS or name in metrics else name: value
        for name, value in groups[0].metrics.items()
    }


def serialize_score(score: float) -> float | None:
    return None if np.isnan(score) else float(score)


def write_logged_columns(run_directory: Path, step: int, groups: Sequence[RolloutGroup]) -> None:
    """Write a row for each completion, if a reward function logged a column."""
    if not any(group.columns.keys() - {RUBRIC_NAME} for group in groups):
        return
    rows = (
        {name: values[index] for name, values in group.columns.items()}
        | {"prompt": group.example.prompt, "completion": trajectory.text}
        | {name: serialize_score(scores[index]) for name, scores in group.scores.items()}
        for group in groups
        for index, trajectory in enumerate(group.trajectories)
    )
    path = run_directory / "completions" / f"step-{step}.jsonl"
    path.parent.mkdir(exist_ok=True)
    atomic_io.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
