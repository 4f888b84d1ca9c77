"""Says which run leads, by a paired comparison on the held-out rows that the runs share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import hypot
from typing import NamedTuple

import numpy as np

from preferent.common import statistics
from preferent.common.auc import compute_placements, estimate_placement_mean
from preferent.common.config import format_cli_flag
from preferent.common.formatting import format_count
from preferent.common.statistics import Estimate
from preferent.runs.held_out import HeldOutResults, HeldOutRow
from preferent.runs.reporting.pairing import METRIC_NAMES, find_obstacles, pair_rows
from preferent.runs.reporting.run_record import RunRecord
from preferent.runs.summary import MIN_SAMPLE_SIZE, describe_small_sample, format_estimate, format_numbers

_MINIMIZED_METRICS = ("loss", "teacher_kl")
_SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "stop", "guidance", "sampling_steps")


class RowLead(NamedTuple):
    """`lead` is positive if the first run did better on this row."""

    lead: float
    first: HeldOutRow
    second: HeldOutRow


@dataclass(frozen=True)
class Comparison:
    """`first` is the run that is ahead, if either is. `rows` is empty unless the runs were paired."""

    first: RunRecord
    second: RunRecord
    text: str
    has_leader: bool = False
    is_comparable: bool = True
    rows: list[RowLead] = field(default_factory=list)


class _Measurement(NamedTuple):
    """`lead` is positive if the first run is better. A `caveat` rules out a leader."""

    first_value: float
    second_value: float
    lead: Estimate
    sample_description: str
    caveat: str
    rows: list[RowLead]


def compare_runs(runs: Sequence[RunRecord]) -> list[Comparison]:
    """In each group of comparable runs, compare the best with the others. Then say why the groups differ."""
    groups: list[list[RunRecord]] = []
    for run in runs:
        if group := next((group for group in groups if not find_obstacles(group[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
    comparisons = []
    for group in groups:
        best = reduce(lambda first, second: compare_pair(first, second).first, group)
        comparisons += [compare_pair(best, run) for run in group if run is not best]
    largest_group = max(groups, key=len)
    return comparisons + [
        compare_pair(largest_group[0], group[0]) for group in groups if group is not largest_group
    ]


def summarize_comparisons(comparisons: Sequence[Comparison]) -> str:
    """Return a headline for three or more runs, or "" if some of them cannot be compared."""
    if len(comparisons) < 2 or not all(comparison.is_comparable for comparison in comparisons):
        return ""
    best = comparisons[0].first
    if all(comparison.has_leader and comparison.first is best for comparison in comparisons):
        return f"{best.name} leads each of the other {len(comparisons)} runs."
    return "No run is shown to lead all the others."


def compare_pair(first: RunRecord, second: RunRecord) -> Comparison:
    if obstacles := find_obstacles(first, second):
        text = f"{first.name} and {second.name} cannot be compared: {'; '.join(obstacles)}."
        return Comparison(first, second, text, is_comparable=False)
    assert first.held_out and second.held_out
    metric_name = METRIC_NAMES[first.held_out.metric]
    measurement = _measure_lead(first.held_out, second.held_out)
    if measurement.lead.value < 0:
        measurement = _measure_lead(second.held_out, first.held_out)
        first, second = second, first
    first_value, second_value = format_numbers(measurement.first_value, measurement.second_value)
    finding = (
        f"the {metric_name} is {first_value} against {second_value}, "
        f"a lead of {format_estimate(*measurement.lead)} {measurement.sample_description}"
    )
    caveat = measurement.caveat or (f"{first.name} has collapsed" if first.summary.get("collapsed") else "")
    has_leader = measurement.lead.low > 0 and not caveat
    if has_leader:
        sentences = [f"{first.name} leads {second.name}: {finding}."]
        if not first.summary.get("better"):
            sentences.append(f'But the verdict of {first.name} itself is not "Better".')
    else:
        explanation = f"but {caveat}" if caveat else "which could be chance"
        sentences = [f"Neither {first.name} nor {second.name} is shown to lead: {finding}, {explanation}."]
    configs = first.evaluation_run.config, second.evaluation_run.config
    if options := [name for name in _SAMPLING_OPTIONS if configs[0].get(name) != configs[1].get(name)]:
        sentences.append(f"They also sample with other values of {', '.join(map(format_cli_flag, options))}.")
    return Comparison(first, second, " ".join(sentences), has_leader, rows=measurement.rows)


def _measure_lead(first: HeldOutResults, second: HeldOutResults) -> _Measurement:
    pairs, conflict_count = pair_rows(first, second)
    if first.metric == "mean_return" and 2 * len(pairs) < min(len(first.rows), len(second.rows)):
        return _measure_independent_episodes(first, second)
    if first.metric == "auc":
        pairs.sort(key=lambda pair: pair[0].label != "good")  # The order of `compute_placements`.
    values = np.array([[row.value for row in pair] for pair in pairs]).T  # (2, pair_count)
    clusters, weights = (
        np.array([row.cluster for row, _ in pairs]),
        np.array([row.weight for row, _ in pairs]),
    )
    noun = "episode" if first.metric == "mean_return" else "held-out row"
    description = f"on {format_count(len(pairs), f'shared {noun}')}"
    if conflict_count:
        description += f" (without {conflict_count:,} whose labels differ)"

    sign = -1 if first.metric in _MINIMIZED_METRICS else 1
    if first.metric == "auc":
        is_good = np.array([row.label == "good" for row, _ in pairs])
        if is_good.all() or not is_good.any():
            caveat = "these rows are all good, or all bad"
            return _Measurement(0.5, 0.5, Estimate(0, -1, 1), description, caveat, [])
        values = np.stack([compute_placements(scores, is_good) for scores in values])
        lead = estimate_placement_mean(clusters[is_good], clusters[~is_good], values[0] - values[1])
        lead = Estimate(*np.clip(lead, -1, 1))
    elif first.metric in _MINIMIZED_METRICS:
        lead = statistics.estimate_mean(values[1] - values[0], clusters, weights)
    else:
        lead = _estimate_mean_lead(values, clusters)
    row_leads = sign * (values[0] - values[1])

    unit = "episode" if first.metric == "mean_return" else "prompt"
    caveat = describe_small_sample(len(set(clusters)), unit)
    # The t interval is too narrow if nearly all differences are 0.
    if not caveat and (count := len(set(clusters[row_leads != 0]))) < MIN_SAMPLE_SIZE:
        caveat = (
            f"they differ on only {format_count(count, unit)}" if count else f"no {noun} tells them apart"
        )
    rows = [RowLead(row_lead, *pair) for row_lead, pair in zip(row_leads.tolist(), pairs, strict=True)]
    first_value, second_value = np.average(values, 1, weights)
    return _Measurement(first_value, second_value, lead, description, caveat, rows)


def _estimate_mean_lead(values: np.ndarray, clusters: np.ndarray) -> Estimate:
    """`values` is (2, pair_count)."""
    lead = statistics.estimate_mean_gain(values[0], values[1], clusters)
    if lead.high - lead.low > 1e-12 or values.min() < 0 or values.max() > 1:
        return lead
    # Equal differences give a t interval of zero width. Wilson's bounds the fraction of rows with another.
    cluster_count = len(set(clusters))
    fraction = statistics.estimate_proportion(0, cluster_count).high
    return Estimate(
        lead.value, lead.value - fraction * (1 + lead.value), lead.value + fraction * (1 - lead.value)
    )


def _measure_independent_episodes(first: HeldOutResults, second: HeldOutResults) -> _Measurement:
    """Runs with other seeds share no episode, but each run's episodes sample the same distribution."""
    first_mean, second_mean = (
        statistics.estimate_mean([row.value for row in results.rows]) for results in (first, second)
    )
    value = first_mean.value - second_mean.value
    half_width = hypot(first_mean.high - first_mean.value, second_mean.high - second_mean.value)
    counts = len(first.rows), len(second.rows)
    return _Measurement(
        first_mean.value,
        second_mean.value,
        Estimate(value, value - half_width, value + half_width),
        "on {:,} and {:,} episodes, which have other seeds and are not paired".format(*counts),
        describe_small_sample(min(counts), "episode"),
        [],
    )
