"""Held-out accuracy, calibration and AUC, compared with chance and with the length baseline."""

from functools import partial

import numpy as np

from preferent.common import statistics
from preferent.common.auc import compute_placements, estimate_placement_mean
from preferent.common.formatting import format_count
from preferent.common.statistics import Estimate
from preferent.objectives.preference import compute_win_score
from preferent.runs.length_baseline import compare_to_length_baseline
from preferent.runs.summary import EvaluationResult
from preferent.text.data.splits import DatasetSplits
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.evaluation.held_out_rows import record_pair_results, record_rating_results
from preferent.text.evaluation.policy_comparison import join_contents

MIN_CALIBRATION_BIN_SIZE, MAX_CALIBRATION_BINS = 30, 8


class HeldOutPairs:
    """The held-out comparisons that are not ties. `scores` are (num_completions,), in the order of `rows`."""

    def __init__(self, dataset: DatasetSplits, rows: list[TokenizedExample]) -> None:
        self._dataset, self._rows = dataset, rows
        pairs = []
        character_counts: list[int] = []
        for row_index, row in enumerate(rows):
            offset = len(character_counts)
            pairs += [
                (offset + chosen, offset + rejected, preference, row_index)
                for chosen, rejected, preference in row.comparisons
                if preference > 0.5
            ]
            completions = dataset.get_held_out_example(row).completions
            character_counts += [len(join_contents(completion)) for completion in completions]
        table = np.array(pairs).reshape(-1, 4)
        self.chosen_indices, self._rejected_indices, _, row_indices = table.astype(int).T
        self._preferences = table[:, 2]
        self._clusters = dataset.held_out_prompt_keys[row_indices]
        self._longer_outcomes = compute_win_score(self._compute_margins(np.array(character_counts)))

    def estimate_accuracy(self, scores: np.ndarray) -> Estimate:
        return statistics.estimate_rate(compute_win_score(self._compute_margins(scores)), self._clusters)

    def evaluate_scores(self, scores: np.ndarray, with_calibration: bool = False) -> EvaluationResult:
        if not len(self.chosen_indices):
            return EvaluationResult(False, "every held-out pair is a tie.")
        margins = self._compute_margins(scores)
        outcomes = compute_win_score(margins)
        result = compare_to_length_baseline(
            "accuracy",
            f"on {format_count(len(outcomes), 'pair')}",
            outcomes,
            self._longer_outcomes,
            lambda values: statistics.estimate_rate(values, self._clusters),
            lambda values: statistics.estimate_mean(values, self._clusters),
        )
        for name, mask in (("longer", self._longer_outcomes == 1), ("shorter", self._longer_outcomes == 0)):
            if mask.any():
                accuracy = statistics.estimate_rate(outcomes[mask], self._clusters[mask])
                result.estimates[f"accuracy_when_{name}_won"] = accuracy
        if with_calibration:
            self._add_calibration(result, margins, outcomes)
        result.held_out = record_pair_results(self._dataset, self._rows, scores)
        return result

    def _compute_margins(self, scores: np.ndarray) -> np.ndarray:
        return scores[self.chosen_indices] - scores[self._rejected_indices]

    def _add_calibration(self, result: EvaluationResult, margins: np.ndarray, outcomes: np.ndarray) -> None:
        preferences, clusters = self._preferences, self._clusters
        confidence = 1 / (1 + np.exp(-np.abs(margins)))
        correctness = outcomes * preferences + (1 - outcomes) * (1 - preferences)
        losses = preferences * np.logaddexp(0, -margins) + (1 - preferences) * np.logaddexp(0, margins)
        result.estimates["loss"] = statistics.estimate_mean(losses, clusters, bounds=statistics.NON_NEGATIVE)
        result.estimates["overconfidence"] = statistics.estimate_mean(
            confidence - correctness, clusters, bounds=(-0.5, 1)
        )
        bin_count = np.clip(len(confidence) // MIN_CALIBRATION_BIN_SIZE, 1, MAX_CALIBRATION_BINS)
        bins = []
        for indices in np.array_split(confidence.argsort(), bin_count):
            accuracy = statistics.estimate_rate(correctness[indices], clusters[indices])
            bins.append(
                {
                    "right": accuracy.value,
                    "low": accuracy.low,
                    "high": accuracy.high,
                    "stated": float(confidence[indices].mean()),
                    "pairs": len(indices),
                }
            )
        result.details["calibration"] = bins


def evaluate_auc(
    dataset: DatasetSplits, rows: list[TokenizedExample], scores: np.ndarray
) -> EvaluationResult:
    """Evaluate how well the (num_rows,) `scores` rank desirable above undesirable completions."""
    is_desirable = np.array([row.is_desirable for row in rows], bool)
    desirable_count, undesirable_count = is_desirable.sum(), (~is_desirable).sum()
    min_class_size = min(desirable_count, undesirable_count)
    if min_class_size < 2:
        return EvaluationResult(False, "fewer than two good or two bad completions were held out.")
    completions = (dataset.get_held_out_example(row).completions[0] for row in rows)
    character_counts = np.array([len(join_contents(completion)) for completion in completions])
    estimate_delong = partial(
        estimate_placement_mean,
        dataset.held_out_prompt_keys[is_desirable],
        dataset.held_out_prompt_keys[~is_desirable],
    )

    def estimate_auc(placements: np.ndarray) -> Estimate:
        value, low, high = estimate_delong(placements)
        # DeLong's interval has zero width if a small sample happens to be perfectly separated.
        if high - low < 1e-9:
            return statistics.estimate_proportion(value * min_class_size, min_class_size)
        return Estimate(value, max(low, 0.0), min(high, 1.0))

    result = compare_to_length_baseline(
        "auc",
        f"on {desirable_count:,} good and {undesirable_count:,} bad completions",
        compute_placements(scores, is_desirable),
        compute_placements(character_counts, is_desirable),
        estimate_auc,
        estimate_delong,
    )
    result.held_out = record_rating_results(dataset, rows, scores)
    return result
