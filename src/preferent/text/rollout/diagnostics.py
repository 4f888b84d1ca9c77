"""Detects three failures of online training from its metrics: no signal, entropy collapse, runaway length."""

from collections.abc import Mapping, Sequence
from statistics import fmean

# Each check compares the mean of the last rollouts with the mean of the first.
WINDOW_SIZE = 5
_MIN_CONSTANT_GROUP_FRACTION = 0.95
_MAX_ENTROPY_RATIO = 0.1
_MIN_LENGTH_RATIO = 3.0
_MIN_TRUNCATION_INCREASE = 0.25

RolloutMetrics = Mapping[str, float]


def diagnose_training(history: Sequence[RolloutMetrics]) -> dict[str, str]:
    """Return a message for each failure that the last rollouts show. `history` has one entry per rollout."""
    first, last = history[:WINDOW_SIZE], history[-WINDOW_SIZE:]
    if not last:
        return {}
    messages = {
        "signal": _describe_missing_signal(last),
        "entropy": _describe_entropy_collapse(first, last),
        "length": _describe_runaway_length(first, last),
    }
    return {name: message for name, message in messages.items() if message}


def _describe_missing_signal(last: Sequence[RolloutMetrics]) -> str:
    if any("teacher_kl" in metrics or "reward_std" not in metrics for metrics in last):
        return ""
    constant_fraction = fmean(metrics.get("equal_groups", metrics["reward_std"] == 0) for metrics in last)
    if constant_fraction < _MIN_CONSTANT_GROUP_FRACTION:
        return ""
    return (
        f"No learning signal in steps {_format_steps(last)}: {constant_fraction:.0%} of the prompts got the "
        f"same reward for every completion (mean {_compute_mean(last, 'reward'):.3g}). If that is the best "
        "reward, the prompts are solved. Otherwise check the reward in completions.jsonl, and try easier "
        "prompts, SFT first, or a larger --group-size."
    )


def _describe_entropy_collapse(first: Sequence[RolloutMetrics], last: Sequence[RolloutMetrics]) -> str:
    initial, current = (_compute_mean(window, "entropy") for window in (first, last))
    if current >= _MAX_ENTROPY_RATIO * initial:
        return ""
    return (
        f"Entropy collapsed from {initial:.3g} to {current:.3g} nats per token by steps "
        f"{_format_steps(last)}, so the policy hardly explores. If the reward can still rise, use a lower "
        "--lr or a higher --beta."
    )


def _describe_runaway_length(first: Sequence[RolloutMetrics], last: Sequence[RolloutMetrics]) -> str:
    initial_length, length = (_compute_mean(window, "length") for window in (first, last))
    initial_truncated, truncated = (_compute_mean(window, "cut_share") for window in (first, last))
    if (
        length < _MIN_LENGTH_RATIO * initial_length
        and truncated < initial_truncated + _MIN_TRUNCATION_INCREASE
    ):
        return ""
    return (
        f"Runaway length: completions grew from {initial_length:.0f} to {length:.0f} tokens by steps "
        f"{_format_steps(last)}, and {truncated:.0%} are truncated ({initial_truncated:.0%} at the start). "
        "Check in completions.jsonl whether the reward favors length, and consider --cut-penalty."
    )


def _compute_mean(window: Sequence[RolloutMetrics], name: str) -> float:
    return fmean(metrics[name] for metrics in window)


def _format_steps(window: Sequence[RolloutMetrics]) -> str:
    return f"{window[0]['step']:.0f} to {window[-1]['step']:.0f}"
