"""A run's `config.json`: reading it, and comparing it with the settings of a resuming command."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from preferent.common.atomic_io import STAGING_PREFIX
from preferent.common.config import format_cli_flag
from preferent.errors import RunDirectoryError

# A version-2 run groups near-duplicate prompts in its split, and pins its template date.
RUN_FORMAT_VERSION = 2
LOCK_FILE = ".lock"
REFERENCE_FILES = "reference*.safetensors"
# What a text run trains on, for a model that is exported from one of its checkpoints.
PROVENANCE_FILES = ("taught_by.json", "trained_prompts.json")
# What a run may write before its first checkpoint.
PRELIMINARY_FILES = (
    REFERENCE_FILES,
    *PROVENANCE_FILES,
    "completions",
    "completions.jsonl",
    "rollout-weights",
    "metrics.jsonl",
    "stop.json",
    "config.json",
)
UPGRADE_STEP = (
    "An earlier release began this run, and may have read its data differently. If the data is unchanged, "
    "continue from its weights: give --model {run_directory} with a new --out."
)
# A resumed run may change these: they do not affect the result, or only through the number of steps.
_MUTABLE_OPTIONS = {
    "activation_checkpointing", "allow_untrusted_judge", "concurrency", "epochs", "guidelines", "host",
    "images_at_once", "max_staleness", "max_steps", "out", "port", "recipe", "request_fields",
    "rollout_server", "save_every", "shard", "teacher_server", "timeout", "token_budget", "tool_timeout",
    "tracker", "video",
}  # fmt: skip


def read_config(run_directory: Path) -> dict[str, Any]:
    """Return the run's `config.json`. Raise if it is not a run's, or is from a later release."""
    try:
        config = json.loads((run_directory / "config.json").read_bytes())
        format_version = int(config["format_version"])
        # Other tools write a config.json too, some with a format_version.
        if "preferent" not in config["versions"] or not {"command", "steps", "fingerprints"} <= config.keys():
            raise KeyError("preferent")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunDirectoryError(
            f"{run_directory} is not a run directory: it has no config.json of a run."
        ) from error
    if format_version > RUN_FORMAT_VERSION:
        raise RunDirectoryError(
            f"{run_directory} has run format {format_version}, and this release reads up to "
            f"{RUN_FORMAT_VERSION}. Upgrade preferent."
        )
    return config


def read_stored_config(out: str | Path) -> dict[str, Any] | None:
    """Return the `config.json` of the run in `out`, if there is one that has started training."""
    run_directory = Path(out).expanduser()
    if not (run_directory / "config.json").is_file() or not has_started(run_directory):
        return None
    try:
        return read_config(run_directory)
    except RunDirectoryError:
        return None  # RunDirectory raises it when it locks the directory.


def inherit_version_1_defaults[ConfigType](config: ConfigType) -> ConfigType:
    """Give a resumed version-1 run the `max_length` that it began with, which had another default."""
    stored = read_stored_config(config.out)  # type: ignore[attr-defined]
    if stored and stored["format_version"] == 1 and getattr(config, "max_length", 0) is None:
        return replace(config, max_length=stored.get("max_length"))  # type: ignore[type-var]
    return config


def has_started(run_directory: Path) -> bool:
    metrics_path = run_directory / "metrics.jsonl"
    return has_results(run_directory) or (metrics_path.exists() and metrics_path.stat().st_size > 0)


def has_results(run_directory: Path) -> bool:
    return has_other_files(run_directory, PRELIMINARY_FILES)


def has_other_files(run_directory: Path, ignored_patterns: tuple[str, ...] = ()) -> bool:
    # A judge's cached responses are valid under any settings.
    patterns = (*ignored_patterns, LOCK_FILE, STAGING_PREFIX + "*", "judge.replies*")
    return any(not any(map(path.match, patterns)) for path in run_directory.glob("*"))


def validate_resume(
    run_directory: Path, config: Any, stored: Mapping[str, Any], current: Mapping[str, Any]
) -> None:
    """Raise unless `current`, the record of the dataclass `config`, may resume or extend the `stored` run."""
    if stored["command"] != current["command"]:
        raise RunDirectoryError(f"{run_directory} holds a {stored['command']} run. Name another --out.")
    changed_inputs = _find_changed_keys(stored["fingerprints"], current["fingerprints"])
    differences = [f"{format_cli_flag(name)} has other content" for name in changed_inputs]
    if (run_directory / "summary.json").exists():
        changed_code = _find_changed_keys(
            stored.get("result_fingerprints", {}), current["result_fingerprints"]
        )
        differences += [
            f"the code of {format_cli_flag(name)} changed after it finished" for name in changed_code
        ]
    unchecked_options = _MUTABLE_OPTIONS | (current["fingerprints"].keys() & stored["fingerprints"].keys())
    if all(record.get("pinned", {}).get("automatic_precision") for record in (stored, current)):
        unchecked_options |= {"precision"}  # The run has moved to a device with or without bf16.
    for field in fields(config):
        # An option that was added after the run began had its default.
        stored_value, value = stored.get(field.name, serialize_option(field.default)), current[field.name]
        if field.name not in unchecked_options and stored_value != value:
            differences.append(f"{format_cli_flag(field.name)} was {stored_value} and is now {value}")
    if not differences and current["steps"] < stored["steps"]:
        differences.append(
            f"--max-steps or --epochs gave {stored['steps']} steps and now give {current['steps']}"
        )
    if differences:
        message = (
            f"{run_directory} holds a run with other settings: {'; '.join(differences)}. "
            "Repeat its settings to resume it, or name another --out."
        )
        if stored["format_version"] < RUN_FORMAT_VERSION and any("data" in name for name in changed_inputs):
            message += " " + UPGRADE_STEP.format(run_directory=run_directory)
        raise RunDirectoryError(message)


def serialize_option(value: Any) -> Any:
    """Convert an option's value to JSON. A function or in-memory data becomes its name in angle brackets."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: serialize_option(item) for key, item in value.items()}
    if is_dataclass(value):
        return serialize_option(value.to_dict() if hasattr(value, "to_dict") else vars(value))
    is_row_list = isinstance(value, tuple | list) and len(value) > 0 and isinstance(value[0], Mapping)
    if isinstance(value, tuple | list) and not is_row_list:
        return [serialize_option(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _find_changed_keys(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A key that was added after the run began has not changed."""
    return [key for key, value in current.items() if stored.get(key, value) != value]
