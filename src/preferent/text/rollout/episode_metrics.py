"""Metrics of episodes with tools, and the check that stops a run whose tool calls all fail."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

import numpy as np

from preferent.common.formatting import format_count
from preferent.errors import EnvError
from preferent.rewards.episode import Episode, ToolError, ToolErrorKind

SUCCESS_METRIC = "success_rate"
# Consecutive failed calls that stop a run: before any call has succeeded, and afterwards.
MAX_INITIAL_FAILURES, MAX_CONSECUTIVE_FAILURES = 32, 256
_FORMAT_HINT = "Teach the model the call format with `preferent sft`, or check the chat template."
_HINTS: dict[ToolErrorKind, str] = {
    "malformed_call": _FORMAT_HINT,
    "unknown_tool": _FORMAT_HINT,
    "invalid_arguments": f"Check the tool's type hints and docstring. {_FORMAT_HINT}",
    "exception": "Fix the tool and run the same command again.",
    "timeout": "Fix the tool or raise --tool-timeout, and run the command again.",
}


def compute_episode_metrics(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    """Return each metric's values, (num_episodes,)."""
    metrics = {
        "turns": [episode.turn_count for episode in episodes],
        "turn_limit_share": [episode.reached_turn_limit for episode in episodes],
        "tool_calls": [episode.tool_call_count for episode in episodes],
        "tool_errors": [len(episode.tool_errors) for episode in episodes],
    }
    for kind in get_args(ToolErrorKind):
        metrics[f"tool_errors/{kind}"] = [
            sum(error.kind == kind for error in episode.tool_errors) for episode in episodes
        ]
    return {name: np.array(values, float) for name, values in metrics.items()}


def compute_successes(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return 1 where a score reaches `threshold`, 0 where it does not, and NaN where it is missing."""
    return np.where(np.isnan(scores), np.nan, scores >= threshold)


class EpisodeTotals:
    """Sums the metrics of episodes that are not kept in memory."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()

    def add(self, episodes: Sequence[Episode]) -> None:
        self._totals.update(
            {name: int(values.sum()) for name, values in compute_episode_metrics(episodes).items()}
        )
        self._totals["episodes"] += len(episodes)

    def describe(self) -> str:
        totals = self._totals
        kinds = [
            f"{kind}: {count:,}"
            for kind in get_args(ToolErrorKind)
            if (count := totals[f"tool_errors/{kind}"])
        ]
        breakdown = f" ({', '.join(kinds)})" if kinds else ""
        return (
            f"Episodes: {totals['episodes']:,}, of which {totals['turn_limit_share']:,} reached --max-turns. "
            f"Tool calls: {totals['tool_calls']:,}, of which {totals['tool_errors']:,} failed{breakdown}."
        )


class ToolFailureMonitor:
    """Receives each batch of a run's episodes."""

    def __init__(self) -> None:
        self._has_succeeded = False
        self._errors: list[ToolError] = []  # Since the last batch with a successful call

    def validate_batch(self, episodes: Sequence[Episode], is_last: bool) -> None:
        """Raise if every call fails. A few invalid calls in a short run are left to the metrics."""
        if any(episode.tool_call_count > len(episode.tool_errors) for episode in episodes):
            self._has_succeeded, self._errors = True, []
            return
        self._errors += [error for episode in episodes for error in episode.tool_errors]
        has_never_run = (
            is_last
            and not self._has_succeeded
            and any(error.kind in ("exception", "timeout") for error in self._errors)
        )
        limit = MAX_CONSECUTIVE_FAILURES if self._has_succeeded else MAX_INITIAL_FAILURES
        if len(self._errors) < limit and not has_never_run:
            return
        kind_counts = Counter(error.kind for error in self._errors)
        # A tool that fails on every valid call is the cause, however many calls were invalid.
        kind = max(kind_counts, key=lambda kind: (kind in ("exception", "timeout"), kind_counts[kind]))
        message = Counter(error.message for error in self._errors if error.kind == kind).most_common(1)[0][0]
        counts = ", ".join(f"{name}: {count:,}" for name, count in kind_counts.most_common())
        scope = "since the last successful one" if self._has_succeeded else "so far"
        raise EnvError(
            f"Every tool call {scope} has failed ({format_count(len(self._errors), 'call')}; {counts}). "
            f"Cause: {message.rstrip('.')}. {_HINTS[kind]}"
        )
