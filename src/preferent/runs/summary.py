"""A run's evaluation result, as `summary.json` stores it and as the terminal shows it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path
from typing import Any

from preferent.common.formatting import format_count
from preferent.errors import RunDirectoryError
from preferent.runs.held_out import HeldOutResults

NOT_SHOWN = "Not shown to be better"
# Fewer samples than this can all improve by chance more often than a 95% confidence interval allows.
MIN_SAMPLE_SIZE = 6
_MIN_DIGITS, _MAX_DIGITS = 3, 6
_CHANCE_LEVEL = 0.5


@dataclass
class EvaluationResult:
    """Held-out metrics. Each estimate is a value and the bounds of its 95% confidence interval.

    `held_out` has the result on each row. It is stored in a file of its own, and is not part of `to_dict`.
    """

    better: bool
    reason: str
    estimates: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    held_out: HeldOutResults | None = None

    def require_sample_size(self, count: int, noun: str) -> EvaluationResult:
        """Return this result, without "Better" if `count` independent samples are too few."""
        caveat = describe_small_sample(count, noun)
        return replace(self, better=False, reason=f"{caveat}; {self.reason}") if caveat else self

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": f"{'Better' if self.better else NOT_SHOWN}: {self.reason}",
            "better": bool(self.better),
            "eval": serialize_estimates(self.estimates),
            **self.details,
        }


def describe_small_sample(count: int, noun: str) -> str:
    """Return a caveat, or an empty string if `count` is large enough for a verdict."""
    verb = "is" if count == 1 else "are"
    return f"{format_count(count, noun)} {verb} too few to tell" if count < MIN_SAMPLE_SIZE else ""


def serialize_estimates(estimates: Mapping[str, tuple[float, float, float]]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for name, (value, *bounds) in estimates.items():
        metrics[name] = float(value)
        metrics[f"{name}_interval"] = [float(bound) if isfinite(bound) else None for bound in bounds]
    return metrics


def format_number(value: float, digits: int = _MIN_DIGITS) -> str:
    """Show at least `digits` decimals and `digits` significant digits. Only an exact zero is "0"."""
    if value == 0:
        return "0"
    return f"{value:#.{digits}g}" if abs(value) < 0.1 else f"{value:.{digits}f}"


def format_numbers(*values: float) -> list[str]:
    """Use the fewest digits that tell as many of `values` apart as `_MAX_DIGITS` digits do."""
    candidates = (
        [format_number(value, digits) for value in values] for digits in range(_MIN_DIGITS, _MAX_DIGITS + 1)
    )
    return max(candidates, key=lambda texts: len(set(texts)))


def format_change(before: float, after: float) -> str:
    return "from {} to {}".format(*format_numbers(before, after))


def format_estimate(value: float, low: float | None, high: float | None) -> str:
    """Verdicts compare the bounds with 0 or 0.5, so a bound is not rounded to either."""
    if low is None or high is None or not isfinite(high - low):
        return f"{format_number(value)} (too few rows for an interval)"
    return "{} ({} to {})".format(*format_numbers(value, low, high, _CHANCE_LEVEL))


class Summary(dict[str, Any]):
    """The content of `summary.json` in `directory`."""

    def __init__(self, content: Mapping[str, Any], directory: Path) -> None:
        super().__init__(content)
        self.directory = directory

    def format_metrics(self) -> dict[str, str]:
        """Each held-out metric with its confidence interval, by display name."""
        metrics = self.get("eval", {})
        return {
            name.replace("_", " "): format_estimate(value, *metrics[f"{name}_interval"])
            for name, value in metrics.items()
            if f"{name}_interval" in metrics
        }

    def format_result_lines(self, title: str = "Held out") -> list[str]:
        lines = []
        if metrics := self.format_metrics():
            width = max(map(len, metrics))
            lines.append(f"{title}, with 95% confidence intervals:")
            lines += [f"  {name:<{width}}  {text}" for name, text in metrics.items()]
            lines.append("")
        return [*lines, *(f"Note: {note}" for note in self.get("notes", [])), self["verdict"]]

    def __str__(self) -> str:
        lines = []
        for example in self.get("examples", [])[:3]:
            lines += [f"{key:>7}: {_shorten_to_line(example[key])}" for key in ("prompt", "before", "after")]
            lines.append("")
        lines += self.format_result_lines()
        if (self.directory / "model").exists():
            lines.append(f"Model:  {self.directory / 'model'}")
        return "\n".join([*lines, f"Report: {self.directory / 'report.html'}"])


def read_summary(run_directory: Path) -> Summary | None:
    """Return the run's `summary.json`, or None if the run is not finished."""
    path = run_directory / "summary.json"
    if not path.exists():
        return None
    try:
        summary = Summary(json.loads(path.read_bytes()), run_directory)
        str(summary)  # Reads every entry that the terminal and the report show.
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunDirectoryError(
            f"{path} is damaged ({type(error).__name__}: {error}). "
            "Delete it and run the run's command again, which repeats the evaluation."
        ) from error
    return summary


def _shorten_to_line(text: str, max_length: int = 200) -> str:
    """Collapse white space and control characters, and truncate to `max_length` characters."""
    line = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"
