"""`RUN/completions.jsonl`: a bounded sample of a run's training completions, with their rewards."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from preferent.common.atomic_io import write_atomically
from preferent.rewards.episode import append_observation
from preferent.text.rollout.reward_logging import serialize_score
from preferent.text.rollout.trajectory import RolloutGroup

COMPLETIONS_FILE = "completions.jsonl"
MAX_FILE_BYTES = 2**24
MAX_TEXT_LENGTH = 8000
_MIN_ROLLOUTS_PER_FILE = 32


class CompletionLog:
    """When the file is full, it keeps every second rollout, then every fourth, and so on."""

    def __init__(self, run_directory: Path, steps_per_rollout: int) -> None:
        self._path, self._steps_per_rollout = run_directory / COMPLETIONS_FILE, steps_per_rollout
        self._is_first_append = True

    def append(self, step: int, groups: Sequence[RolloutGroup]) -> None:
        if self._is_first_append and self._path.exists():
            # An earlier process may have logged steps after its last checkpoint.
            self._rewrite([line for line_step, line in self._read_lines() if line_step < step])
        self._is_first_append = False
        content = _serialize_groups(step, groups, MAX_FILE_BYTES // _MIN_ROLLOUTS_PER_FILE)
        if self._path.exists() and self._path.stat().st_size + len(content) > MAX_FILE_BYTES:
            self._downsample()
        with self._path.open("ab") as file:
            file.write(content)

    def _downsample(self) -> None:
        lines, stride = list(self._read_lines()), self._steps_per_rollout
        while sum(len(line) for _, line in lines) > 0.75 * MAX_FILE_BYTES:
            stride *= 2
            lines = [(step, line) for step, line in lines if (step - 1) % stride == 0]
        self._rewrite([line for _, line in lines])

    def _read_lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its step. A killed process may have left an incomplete line."""
        with self._path.open("rb") as file:
            for line in file:
                try:
                    step = int(json.loads(line)["step"])
                except ValueError, KeyError, TypeError:
                    continue
                if line.endswith(b"\n"):
                    yield step, line

    def _rewrite(self, lines: list[bytes]) -> None:
        with write_atomically(self._path) as temporary_path:
            temporary_path.write_bytes(b"".join(lines))


def _serialize_groups(step: int, groups: Sequence[RolloutGroup], max_bytes: int) -> bytes:
    """Return as many whole groups as fit `max_bytes`, or else a part of the first."""
    content = bytearray()
    for group_index, group in enumerate(groups):
        group_start = len(content)
        for member_index in range(len(group.trajectories)):
            row = {"step": step, "group": group_index} | _build_row(group, member_index)
            line = json.dumps(_shorten_values(row), ensure_ascii=False, default=str) + "\n"
            encoded_line = line.encode(errors="backslashreplace")
            if len(content) + len(encoded_line) > max_bytes:
                return bytes(content[: group_start or None])
            content += encoded_line
    return bytes(content)


def _build_row(group: RolloutGroup, index: int) -> dict[str, Any]:
    trajectory = group.trajectories[index]
    row: dict[str, Any] = {
        "prompt": append_observation(
            group.example.prompt, trajectory.episode.observation if trajectory.episode else ""
        ),
        "completion": trajectory.text,
        **({"messages": trajectory.messages} if trajectory.episode else {}),
        **{name: serialize_score(scores[index]) for name, scores in group.scores.items()},
        "length": trajectory.sampled_token_count,
        "finish_reason": trajectory.finish_reason,
    }
    if group.columns:
        row["reward_log"] = {name: values[index] for name, values in group.columns.items()}
    return row


def _shorten_values(value: Any) -> Any:
    """Omit the middle of each long string. An image, whose file may be temporary, becomes a placeholder."""
    if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
        half = MAX_TEXT_LENGTH // 2
        return f"{value[:half]} [{len(value) - 2 * half:,} characters omitted] {value[-half:]}"
    if isinstance(value, dict):
        if value.get("type") == "image":
            return {"type": "text", "text": "[image]"}
        return {key: _shorten_values(item) for key, item in value.items()}
    return [_shorten_values(item) for item in value] if isinstance(value, list | tuple) else value
