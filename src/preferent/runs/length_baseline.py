"""Comparison of an accuracy or an AUC with the baseline that ranks completions by length."""

from collections.abc import Callable

import numpy as np

from preferent.common.statistics import Estimate
from preferent.runs.summary import EvaluationResult, format_estimate, format_number


def compare_to_length_baseline(
    metric_name: str,
    sample_description: str,
    model_outcomes: np.ndarray,
    longer_outcomes: np.ndarray,
    estimate_rate: Callable[[np.ndarray], Estimate],
    estimate_mean: Callable[[np.ndarray], Estimate],
) -> EvaluationResult:
    """The model is "Better" if it is significantly above both chance and the better length baseline.

    Both arrays are (num_samples,), from 0 for a wrong prediction to 1 for a correct one. `longer_outcomes`
    are those of the baseline that prefers the longer completion.
    """
    if longer_outcomes.mean() >= 0.5:
        baseline_name, baseline_outcomes = "longer", longer_outcomes
    else:
        baseline_name, baseline_outcomes = "shorter", 1 - longer_outcomes
    rate = estimate_rate(model_outcomes)
    gain = Estimate(*np.clip(estimate_mean(model_outcomes - baseline_outcomes), -1, 1))
    estimates = {
        metric_name: rate,
        "prefer_longer": estimate_rate(longer_outcomes),
        "prefer_shorter": estimate_rate(1 - longer_outcomes),
        "lead_over_length": gain,
    }
    display_name = "AUC" if metric_name == "auc" else metric_name
    headline = f"held-out {display_name} is {format_estimate(*rate)} {sample_description}"
    baseline = f"always choosing the {baseline_name} completion ({format_number(baseline_outcomes.mean())})"
    lead = f"the lead is {format_estimate(*gain)}"
    if rate.low <= 0.5:
        reason = f"{headline}, which {'is worse than chance' if rate.high < 0.5 else 'could be chance'}."
    elif gain.low <= 0:
        reason = f"{headline}. That is above chance, but not clearly above {baseline}: {lead}."
    else:
        reason = f"{headline}, above chance and above {baseline}: {lead}."
    return EvaluationResult(rate.low > 0.5 and gain.low > 0, reason, dict(estimates))
