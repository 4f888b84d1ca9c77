"""Pairs the held-out rows of two runs, or finds the reasons why their results cannot be compared."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

from preferent.common.config import format_cli_flag
from preferent.runs.held_out import HeldOutResults, HeldOutRow
from preferent.runs.reporting.run_record import RunRecord
from preferent.runs.reporting.settings import flatten_config, format_value

METRIC_NAMES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "loss": "loss per token",
    "reward": "reward",
    "win_rate": "win rate",
    "mean_return": "mean return",
    "teacher_kl": "KL from the teacher",
}
# The options that define a metric. Where a run has an option's fingerprint, that is compared instead.
_CONDITIONS = {
    "rewards": ("reward", "reward_weights"),
    "judges": ("judge", "criterion", "preset"),
    "environments": ("env", "env_options", "environment", "tools"),
    "time limits": ("max_episode_steps", "max_new_tokens", "max_turns", "tool_timeout"),
}
# In the control commands, options of these names affect only training.
_CONDITIONS_BY_COMMAND = {"eval": {"baselines": ("baseline",)}, "distill": {"teachers": ("teacher",)}}
# Above this fraction of conflicting rows, the remaining rows are no longer a fair sample.
_MAX_CONFLICT_FRACTION = 0.05


class RowPairing(NamedTuple):
    """`conflict_count` rows are in both runs with other labels, and are not among `pairs`."""

    pairs: list[tuple[HeldOutRow, HeldOutRow]]
    conflict_count: int


def pair_rows(first: HeldOutResults, second: HeldOutResults) -> RowPairing:
    candidates: dict[tuple[str, str], deque[HeldOutRow]] = defaultdict(deque)
    for row in second.rows:
        candidates[row.key, row.label].append(row)
    pairs, unpaired_keys = [], []
    for row in first.rows:
        if matches := candidates[row.key, row.label]:
            pairs.append((row, matches.popleft()))
        else:
            unpaired_keys.append(row.key)
    remaining_keys = {key for (key, _), rows in candidates.items() if rows}
    return RowPairing(pairs, sum(key in remaining_keys for key in unpaired_keys))


def find_obstacles(first: RunRecord, second: RunRecord) -> list[str]:
    """Return a clause for each reason why the two runs cannot be compared."""
    runs = first, second
    if unfinished := [run for run in runs if not run.summary]:
        return [f"{run.name} is not finished" for run in unfinished]
    if unevaluated := [run for run in runs if not run.summary.get("eval")]:
        return [f"{run.name} has no held-out result" for run in unevaluated]
    if first.held_out and second.held_out and first.held_out.metric != second.held_out.metric:
        metric_names = METRIC_NAMES[first.held_out.metric], METRIC_NAMES[second.held_out.metric]
        return ["they have other metrics ({} and {})".format(*metric_names)]
    obstacles = _compare_conditions(first, second)
    obstacles += [
        f"{run.name} was evaluated on rows that were trained on"
        for run in runs
        if run.summary.get("contaminated")
    ]
    if first.held_out and second.held_out:
        return obstacles + _compare_rows(first.held_out, second.held_out)
    fingerprints = {run.summary.get("data", {}).get("held_out_fingerprint") for run in runs} - {None}
    if len(fingerprints) > 1:
        obstacles.append("they were evaluated on other data")
    return obstacles or [_describe_missing_rows(run) for run in runs if not run.held_out]


def _describe_missing_rows(run: RunRecord) -> str:
    problem = f"{run.name} stores no results per row, so it cannot be paired"
    if run.config["command"].startswith(("behavior", "image pretrain")):
        return problem
    return f"{problem} (for a run of an earlier release, delete its summary.json and repeat its command)"


def _compare_rows(first: HeldOutResults, second: HeldOutResults) -> list[str]:
    if first.metric == "mean_return":  # Episodes of one environment need not be the same ones.
        return []
    pairs, conflict_count = pair_rows(first, second)
    shared_count = len(pairs) + conflict_count
    if not shared_count:
        return ["they were evaluated on other data, with no held-out row in common"]
    if conflict_count > _MAX_CONFLICT_FRACTION * shared_count:
        return [f"they have other labels on {conflict_count:,} of their {shared_count:,} shared rows"]
    if first.metric == "loss" and any(
        first_row.weight != second_row.weight for first_row, second_row in pairs
    ):
        return ["they split the same rows into other tokens (another tokenizer, template or --max-length)"]
    return []


def _compare_conditions(first: RunRecord, second: RunRecord) -> list[str]:
    configs = [dict(run.evaluation_run.config) for run in (first, second)]
    if first.held_out and second.held_out:
        configs[0] |= first.held_out.conditions
        configs[1] |= second.held_out.conditions
    conditions = _CONDITIONS | _CONDITIONS_BY_COMMAND.get(configs[0]["command"], {})
    obstacles = []
    for description, names in conditions.items():
        differences = [_describe_difference(name, *configs) for name in names]
        if any(differences):
            obstacles.append(f"they have other {description} ({'; '.join(filter(None, differences))})")
    return obstacles


def _describe_difference(name: str, *configs: dict[str, Any]) -> str:
    """Return "" if the option `name` is equal in both configs, or is missing from one."""
    if any(name not in config for config in configs):
        return ""
    first, second = (_format_option(name, config) for config in configs)
    is_different = first != second
    for key in ("fingerprints", "result_fingerprints"):
        digests = [config.get(key, {}).get(name) for config in configs]
        if all(digests) and (is_different := digests[0] != digests[1]):
            break
    if not is_different:
        return ""
    flag = format_cli_flag(name)
    return f"{flag} {first} has other content" if first == second else f"{flag} is {first} and {second}"


def _format_option(name: str, config: dict[str, Any]) -> str:
    value = config[name]
    if name == "reward_weights" and set(value) <= {1}:
        value = None
    leaves = sorted(flatten_config({name: value}).items())
    return " ".join(
        format_value(leaf) if key == name else f"{key.removeprefix(name + '.')}={format_value(leaf)}"
        for key, leaf in leaves
    )
