"""Sources of preference labels. The scripted ones are B-Pref's (Lee et al. 2021), and read the true reward.

B-Pref's skip and tie thresholds are fractions of the return, which assumes positive rewards. These come from
the distribution of recent segment returns, so they mean the same in every environment.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from preferent.control.preference.segment_buffer import SegmentBatch
from preferent.objectives.preference import compute_win_score

_MISTAKE_PROBABILITY = 0.1
_MYOPIC_DISCOUNT = 0.9
_SKIP_QUANTILE = 0.3
_TIE_THRESHOLD_IN_STDS = 0.2


class Teacher(ABC):
    """Queries count from 0. A preference is the probability that the first segment is better, or NaN."""

    @abstractmethod
    def query_preference(
        self, query_index: int, pair: SegmentBatch, recent_segments: SegmentBatch, rng: np.random.Generator
    ) -> float:
        """Return the preference between the two segments of `pair`, or NaN if it is skipped or pending."""

    def poll_preferences(self, preferences: np.ndarray) -> int:
        """Write asynchronous labels into `preferences`, by query index. Return the number still pending."""
        return 0

    def report_waiting(self) -> None:  # noqa: B027
        """Called repeatedly while training is paused for pending labels."""

    def recover_queries(self, start_index: int) -> Iterator[SegmentBatch]:
        """Yield the pairs from `start_index` on, which were queried between the checkpoint and a crash."""
        return iter(())


class ScriptedTeacher(Teacher):
    """`name` is a value of --teacher."""

    def __init__(self, name: str) -> None:
        self._name = name

    def query_preference(
        self, query_index: int, pair: SegmentBatch, recent_segments: SegmentBatch, rng: np.random.Generator
    ) -> float:
        discount = _MYOPIC_DISCOUNT if self._name == "myopic" else 1.0
        steps_to_end = np.arange(pair.true_rewards.shape[1])[::-1]
        first_return, second_return = pair.true_rewards @ (discount**steps_to_end)
        margin = first_return - second_return
        match self._name:
            case "noisy":
                return float(rng.random() < expit(margin))
            case "mistake":
                if rng.random() < _MISTAKE_PROBABILITY:
                    return 1 - compute_win_score(margin)
            case "skip":
                skip_threshold = np.quantile(recent_segments.true_rewards.sum(1), _SKIP_QUANTILE)
                if max(first_return, second_return) < skip_threshold:
                    return np.nan
            case "equal":
                if abs(margin) < _TIE_THRESHOLD_IN_STDS * recent_segments.true_rewards.sum(1).std():
                    return 0.5
        return compute_win_score(margin)
