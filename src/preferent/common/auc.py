"""The AUC as a mean of placement values, with the confidence interval of DeLong et al. (1988)."""

from math import hypot

import numpy as np

from preferent.common.statistics import Estimate, compute_auc_placements, estimate_mean


def compute_placements(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the placement values of the positives, and then those of the negatives."""
    positives, negatives = scores[is_positive], scores[~is_positive]
    return np.concatenate(
        [compute_auc_placements(positives, negatives), 1 - compute_auc_placements(negatives, positives)]
    )


def estimate_placement_mean(
    positive_clusters: np.ndarray, negative_clusters: np.ndarray, placements: np.ndarray
) -> Estimate:
    """`placements` are from `compute_placements`, or are the differences of two models' placements."""
    positive_count = len(positive_clusters)
    positive_mean = estimate_mean(placements[:positive_count], positive_clusters)
    negative_mean = estimate_mean(placements[positive_count:], negative_clusters)
    value = positive_mean.value
    half_width = hypot(positive_mean.high - positive_mean.value, negative_mean.high - negative_mean.value)
    return Estimate(value, value - half_width, value + half_width)
