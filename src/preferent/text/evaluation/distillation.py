"""The verdict on a distilled student: its KL divergence from the teacher, on its own held-out samples."""

from typing import Final

import numpy as np

from preferent.common import statistics
from preferent.common.formatting import format_count
from preferent.runs.summary import EvaluationResult, format_change, format_estimate
from preferent.text.data.splits import DatasetSplits
from preferent.text.evaluation import agent_metrics
from preferent.text.evaluation.held_out_rows import record_reward_results
from preferent.text.evaluation.online import SampleComparison, check_verdict

TEACHER_KL: Final = "teacher_kl"


def evaluate_distillation(comparison: SampleComparison, dataset: DatasetSplits) -> EvaluationResult:
    """The groups of `comparison` must have the score `TEACHER_KL`, each completion's KL per token."""
    before, after = (
        np.concatenate([group.scores[TEACHER_KL] for group in groups])
        for groups in (comparison.groups_before, comparison.groups_after)
    )
    reduction = statistics.estimate_mean(before - after, comparison.clusters.ravel())
    estimates = {name: comparison.estimates[name] for name in (f"{TEACHER_KL}_before", TEACHER_KL)}
    estimates |= {f"{TEACHER_KL}_reduction": reduction} | comparison.estimates
    reason = (
        f"the KL divergence from the teacher on held-out samples went "
        f"{format_change(before.mean(), after.mean())} nats per token, a reduction of "
        f"{format_estimate(*reduction)} on {format_count(len(comparison.clusters), 'prompt')}."
    )
    gains = [reduction]
    if reward_gain := estimates.get("reward_gain"):
        gains.append(reward_gain)
        reason += (
            f" The reward went {format_change(estimates['reward_before'].value, estimates['reward'].value)}, "
            f"a gain of {format_estimate(*reward_gain)}."
        )
    reason += agent_metrics.describe_success_rates(estimates, "_before")
    is_better = any(gain.low > 0 for gain in gains) and not any(gain.high < 0 for gain in gains)
    result = EvaluationResult(is_better, reason, dict(estimates), {"examples": comparison.examples})
    result.held_out = record_reward_results(
        dataset, comparison.groups_before, comparison.groups_after, TEACHER_KL
    )
    return check_verdict(result, comparison, has_teacher=True)
