"""Everything that an online run reports about its rollouts, besides the metrics of each step."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from preferent.text.rollout.completion_log import CompletionLog
from preferent.text.rollout.diagnostics import WINDOW_SIZE, RolloutMetrics, diagnose_training
from preferent.text.rollout.reward_logging import write_logged_columns
from preferent.text.rollout.trajectory import RolloutGroup

logger = logging.getLogger(__name__)


class RolloutLogger:
    """Only rank 0 may use it."""

    def __init__(self, run_directory: Path, steps_per_rollout: int) -> None:
        self._run_directory, self._steps_per_rollout = run_directory, steps_per_rollout
        self._completion_log = CompletionLog(run_directory, steps_per_rollout)
        self._history: list[RolloutMetrics] | None = None
        self._reported_failures: set[str] = set()

    def log_completions(self, step: int, groups: Sequence[RolloutGroup]) -> None:
        self._completion_log.append(step, groups)
        write_logged_columns(self._run_directory, step, groups)

    def warn_of_failures(self, step: int, metrics: RolloutMetrics) -> None:
        """Record the `metrics` of the rollout that `step` begins with, and log each new failure once."""
        if self._history is None:
            self._history = self._read_history()
        self._history.append({**metrics, "step": step})
        del self._history[WINDOW_SIZE:-WINDOW_SIZE]
        failures = diagnose_training(self._history) if len(self._history) >= WINDOW_SIZE else {}
        for name in sorted(failures.keys() - self._reported_failures):
            logger.warning(failures[name])
        self._reported_failures |= failures.keys()

    def get_notes(self) -> list[str]:
        """Describe the failures that the last rollouts in `metrics.jsonl` show."""
        return list(diagnose_training(self._read_history()).values())

    def _read_history(self) -> list[RolloutMetrics]:
        return [
            entry
            for entry in read_metrics(self._run_directory)
            if "entropy" in entry and (entry["step"] - 1) % self._steps_per_rollout == 0
        ]


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    path = run_directory / "metrics.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
