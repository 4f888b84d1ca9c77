"""Everything that a report reads from one run directory, whether the run is finished or not."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from preferent.errors import RunDirectoryError
from preferent.runs.held_out import HeldOutResults, read_held_out_results
from preferent.runs.run_status import read_run_status
from preferent.runs.stored_config import read_config
from preferent.runs.summary import Summary

type Series = dict[float, float]  # A metric's values, by step.

_MAX_SHORT_NAME_LENGTH = 28


@dataclass(frozen=True, eq=False)
class RunRecord:
    """`index` is the run's position in the report. `summary` is empty if the run is not finished."""

    index: int
    name: str
    summary: Summary

    @property
    def directory(self) -> Path:
        return self.summary.directory

    @property
    def letter(self) -> str:
        return ascii_uppercase[self.index] if self.index < len(ascii_uppercase) else str(self.index + 1)

    @property
    def short_name(self) -> str:
        """The names of a sweep's runs often differ only at the end, so the middle is elided."""
        half_length = _MAX_SHORT_NAME_LENGTH // 2
        is_short = len(self.name) <= _MAX_SHORT_NAME_LENGTH
        return self.name if is_short else f"{self.name[: half_length - 1]}…{self.name[-half_length:]}"

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_config(self.directory)

    @cached_property
    def metrics(self) -> dict[str, Series]:
        """The finite values in `metrics.jsonl`, by name. A metric may be absent from any step."""
        metrics: dict[str, Series] = defaultdict(dict)
        for entry in iterate_log_entries(self.directory / "metrics.jsonl"):
            for name, value in entry.items():
                if isinstance(value, int | float) and isfinite(value):
                    metrics[name][entry["step"]] = value
        return dict(metrics)

    @cached_property
    def stages(self) -> list[RunRecord]:
        """The stages of an `align` run."""
        return [
            RunRecord(self.index, name, Summary(content, self.directory / name))
            for name, content in self.summary.get("stages", {}).items()
        ]

    @property
    def evaluation_run(self) -> RunRecord:
        """The run that computed this run's verdict."""
        has_final_stage = self.stages and (self.stages[-1].directory / "config.json").exists()
        return self.stages[-1] if has_final_stage else self

    @cached_property
    def held_out(self) -> HeldOutResults | None:
        return read_held_out_results(self.evaluation_run.directory) if self.summary else None

    @cached_property
    def verdict(self) -> str:
        return self.summary["verdict"] if self.summary else f"Not finished. {self._describe_status()}"

    def _describe_status(self) -> str:
        state, reason = read_run_status(self.directory)
        step = max(self.metrics.get("step", ()), default=0)
        position = f"step {step:,} of {self.config['steps']:,}"
        if self.config["command"].endswith("eval"):
            position = "in its evaluation"
        elif (self.directory / "model").exists():
            position = f"in its evaluation, after {position}"
        elif step:
            position = f"{'after' if state == 'failed' else 'at'} {position}"
        else:  # A run that fails before its first checkpoint deletes its metrics.
            position = f"at or before step {self.config.get('updates') or 1} of {self.config['steps']:,}"
        return f"Running, {position}." if state == "running" else f"{state.capitalize()} {position}: {reason}"


def iterate_log_entries(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSONL file, each of which has a "step". A missing file has none."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # A running job is writing it.
                return
            try:
                entry = json.loads(line)
                float(entry["step"])
            except (ValueError, KeyError, TypeError) as error:
                raise RunDirectoryError(
                    f"{path} is damaged ({error}). Restore it, or delete line {line_number}."
                ) from error
            yield entry
