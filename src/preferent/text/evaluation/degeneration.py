"""Checks that withhold "Better" from a policy that has collapsed or has changed negligibly.

The thresholds were chosen on the tuning suite of `benchmarks/verdicts.py`; see `docs/evidence.md`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from preferent.common import statistics
from preferent.rewards.completion_group import CompletionGroup
from preferent.runs.summary import EvaluationResult
from preferent.text.data.prefix_tree import TokenIds

MAX_LOG_PROB_DROP = 2.0  # nats per token
MAX_REFERENCE_LOSS_RATIO = 2.0
# A policy may correctly suppress a short reference sample, so its loss is averaged over at least this length.
MIN_REFERENCE_SAMPLE_LENGTH = 16

MIN_SHIFT_PER_COMPLETION = 0.2  # nats
# The higher threshold that applies when most sampled completions are unchanged.
MIN_SHIFT_PER_TOKEN, MAX_UNCHANGED_FRACTION = 0.1, 2 / 3

MAX_DEGENERATE_RATE_INCREASE = 0.2
REPETITION_WINDOW, MAX_REPEATED_TRIGRAM_FRACTION = 64, 0.6
# A constant completion is mode collapse, unless it is as short as a class label.
MIN_CONSTANT_LENGTH, MAX_CONSTANT_FRACTION = 8, 0.9


class Completion(NamedTuple):
    """The token ids and the decoded text of a generated or a labeled completion."""

    ids: TokenIds | Sequence[int]
    text: str
    is_episode: bool = False  # The last turn of an episode with tool calls


class LogProbs(NamedTuple):
    """Total log-probs of the same completions under both models. Each array is (num_completions,)."""

    before: np.ndarray
    after: np.ndarray
    lengths: np.ndarray
    clusters: np.ndarray

    def select(self, indices: np.ndarray) -> LogProbs:
        return LogProbs(*(values[indices] for values in self))

    def estimate_change(self) -> statistics.Estimate:
        """Estimate the mean change per token."""
        return statistics.estimate_mean((self.after - self.before) / self.lengths, self.clusters)


def list_completions(group: CompletionGroup) -> list[Completion]:
    """The turns of an episode rightly repeat the call syntax, so only its last turn is checked."""
    completions = [Completion(ids, text) for ids, text in zip(group.token_ids, group.texts, strict=True)]
    for index, episode in enumerate(group.episodes):
        if episode.tool_call_count:
            completions[index] = Completion(
                group.token_ids[index][-episode.last_turn_length :], group.texts[index], True
            )
    return completions


def compute_repeated_fraction(ids: TokenIds | Sequence[int]) -> float:
    """Return the fraction of repeated trigrams in the last `REPETITION_WINDOW` tokens."""
    window = list(ids[-REPETITION_WINDOW:])
    trigrams = list(zip(window, window[1:], window[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def find_degenerate(completions: Sequence[Completion], clusters: np.ndarray) -> np.ndarray:
    """Return a mask of the completions that are empty, repetitive, or the same for nearly every prompt."""
    texts = [completion.text.strip() for completion in completions]
    constant_text, occurrence_count = Counter(texts).most_common(1)[0]
    is_constant = occurrence_count >= MAX_CONSTANT_FRACTION * len(texts) and len(set(clusters.tolist())) > 1
    return np.array(
        [
            # A long completion without text is a tool call, or is repetitive.
            (not text and len(ids) < MIN_CONSTANT_LENGTH)
            or (is_constant and not is_episode and text == constant_text and len(ids) >= MIN_CONSTANT_LENGTH)
            or compute_repeated_fraction(ids) >= MAX_REPEATED_TRIGRAM_FRACTION
            for (ids, _, is_episode), text in zip(completions, texts, strict=True)
        ]
    )


def check_degenerate_text(
    result: EvaluationResult, is_degenerate: np.ndarray, clusters: np.ndarray, baseline_rate: float
) -> EvaluationResult:
    """Withhold "Better" if the rate of degenerate completions is clearly above `baseline_rate`."""
    result.estimates["degenerate_rate"] = rate = statistics.estimate_rate(is_degenerate, clusters)
    if rate.low - baseline_rate < MAX_DEGENERATE_RATE_INCREASE:
        return result
    return _report_collapse(
        result,
        f"{rate.value:.0%} of its completions are repetitive, empty or identical for every prompt, "
        f"against a baseline of {baseline_rate:.0%}",
    )


def check_preferred_likelihood(result: EvaluationResult, preferred: LogProbs) -> EvaluationResult:
    """Withhold "Better" if the preferred held-out completions became far less likely."""
    result.estimates["chosen_log_probability_change"] = change = preferred.estimate_change()
    if change.value >= -MAX_LOG_PROB_DROP:
        return result
    return _report_collapse(
        result,
        "the log-probability of the preferred held-out completions fell by "
        f"{-change.value:.2f} nats per token",
    )


def check_reference_likelihood(result: EvaluationResult, samples: LogProbs) -> EvaluationResult:
    """Withhold "Better" if the policy no longer models the text that the initial model samples."""
    samples = samples._replace(lengths=np.maximum(samples.lengths, MIN_REFERENCE_SAMPLE_LENGTH))
    result.estimates["reference_log_probability_change"] = change = samples.estimate_change()
    loss_before = -float((samples.before / samples.lengths).mean())
    loss_after = loss_before - change.value
    if loss_after <= max(loss_before + MAX_LOG_PROB_DROP, loss_before * MAX_REFERENCE_LOSS_RATIO):
        return result
    return _report_collapse(
        result,
        f"its loss on the initial model's samples rose from {loss_before:.2f} to "
        f"{loss_after:.2f} nats per token",
    )


def check_change_size(
    result: EvaluationResult, log_probs: LogProbs, is_unchanged: np.ndarray
) -> EvaluationResult:
    """Add the size of the change to the verdict, and withhold "Better" if it is negligible.

    `is_unchanged` marks the completions that both models generate identically from the same random numbers.
    """
    shifts = np.abs(log_probs.after - log_probs.before)
    shift = statistics.estimate_mean(shifts, log_probs.clusters, bounds=statistics.NON_NEGATIVE)
    result.estimates["log_probability_shift"] = shift
    description = (
        f"log-probabilities moved by {shift.value:.3g} nats per completion, and "
        f"{(~is_unchanged).sum():,} of {len(is_unchanged):,} sampled completions changed"
    )
    is_negligible = shift.value < MIN_SHIFT_PER_COMPLETION or (
        is_unchanged.mean() >= MAX_UNCHANGED_FRACTION
        and shifts.sum() / log_probs.lengths.sum() < MIN_SHIFT_PER_TOKEN
    )
    if not is_negligible:
        return replace(result, reason=f"{result.reason} {_capitalize(description)}.")
    reason = f"the model has barely moved: {description}. Raise --lr, or train for more steps."
    return replace(result, better=False, reason=f"{reason} {_capitalize(result.reason)}")


def _report_collapse(result: EvaluationResult, cause: str) -> EvaluationResult:
    """The verdict reports only the first failed check."""
    if result.details.get("collapsed"):
        return result
    reason = f"the model has collapsed: {cause}. Train with a lower --lr. {_capitalize(result.reason)}"
    return replace(result, better=False, reason=reason, details=result.details | {"collapsed": True})


def _capitalize(text: str) -> str:
    return text[:1].upper() + text[1:]
