"""Inter-annotator agreement, its chance level, and each annotator's position bias."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean

from preferent.common.statistics import Estimate, estimate_rate
from preferent.data.label_store.records import Label, Vote

type ValuesByKey = dict[str, list[float]]


@dataclass
class AgreementStatistics:
    """The statistics of one attribute or one annotator.

    `agreements` has a value for each question with several votes, and `outcome_counts` counts the outcomes
    of those votes. `first_position_wins` has a 1 or a 0 for each vote on a pair that is not a tie.

    Both are grouped by question key. Votes on several attributes of the same completions are correlated, so
    each group counts once in a confidence interval.
    """

    label_count: int = 0
    agreements: ValuesByKey = field(default_factory=lambda: defaultdict(list))
    first_position_wins: ValuesByKey = field(default_factory=lambda: defaultdict(list))
    outcome_counts: Counter[float] = field(default_factory=Counter)
    is_pointwise: bool = False

    @property
    def overlapping_count(self) -> int:
        return sum(map(len, self.agreements.values()))

    @property
    def agreement(self) -> Estimate | None:
        return _estimate_grouped_rate(self.agreements)

    @property
    def first_position_rate(self) -> Estimate | None:
        return _estimate_grouped_rate(self.first_position_wins)

    @property
    def chance_agreement(self) -> float:
        """The agreement of random annotators with the observed rate of ties, or of "good" if pointwise."""
        if self.is_pointwise:
            good_rate = self.outcome_counts[1.0] / self.outcome_counts.total()
            return good_rate**2 + (1 - good_rate) ** 2
        tie_rate = self.outcome_counts[0.5] / self.outcome_counts.total()
        return tie_rate**2 + (1 - tie_rate) ** 2 / 2


def compute_agreement_statistics(
    labels: Iterable[Label],
) -> tuple[dict[str, AgreementStatistics], dict[str, AgreementStatistics]]:
    """Return the statistics by attribute, and by annotator."""
    by_attribute: dict[str, AgreementStatistics] = defaultdict(AgreementStatistics)
    by_annotator: dict[str, AgreementStatistics] = defaultdict(AgreementStatistics)
    for label in labels:
        attribute = by_attribute[label.question.attribute]
        attribute.label_count += 1
        attribute.is_pointwise = label.question.is_pointwise
        for vote in label.votes:
            annotator = by_annotator[vote.annotator]
            annotator.label_count += 1
            if len(vote.display_order) == 2:
                first_position_preference = vote.get_preference(*vote.display_order)
                if first_position_preference != 0.5:
                    annotator.first_position_wins[label.key].append(first_position_preference)
            if other_votes := [other for other in label.votes if other is not vote]:
                agreement = fmean(compute_agreement(vote, other) for other in other_votes)
                annotator.agreements[label.key].append(agreement)
                attribute.outcome_counts.update(_list_outcomes(vote))
        if len(label.votes) > 1:
            vote_pairs = combinations(label.votes, 2)
            attribute.agreements[label.key].append(fmean(compute_agreement(*pair) for pair in vote_pairs))
    return dict(by_attribute), dict(by_annotator)


def compute_agreement(first: Vote, second: Vote) -> float:
    """Return the fraction of a question's completion pairs on which two votes have the same outcome."""
    outcome_pairs = zip(_list_outcomes(first), _list_outcomes(second), strict=True)
    return fmean(first_outcome == second_outcome for first_outcome, second_outcome in outcome_pairs)


def _estimate_grouped_rate(groups: ValuesByKey) -> Estimate | None:
    return estimate_rate([fmean(values) for values in groups.values()]) if groups else None


def _list_outcomes(vote: Vote) -> list[float]:
    """Return the preference for each pair of completions, or the score of a single completion."""
    if len(vote.scores) == 1:
        return [float(vote.scores[0])]
    return [vote.get_preference(*pair) for pair in combinations(range(len(vote.scores)), 2)]
