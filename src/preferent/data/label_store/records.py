"""A question for annotators, one annotator's vote on it, and the label that aggregates the votes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from preferent.data.layouts.comparisons import make_comparison, merge_side_columns
from preferent.data.records import Comparison, Example, Text


@dataclass(frozen=True)
class Question:
    """One completion is rated good or bad, two are compared, and more are ranked.

    `key` and `attribute` identify the question, so adding it again has no effect. A higher `priority` is
    served first; None means 0 for a new question, and leaves a stored priority unchanged. Annotators never
    see `key`, `extra_columns` or `completion_metadata`, which has a dict for each completion, with values
    such as its model's name. `truncated` is empty, or has a flag for each completion. The store fills in
    `media_digests`, the digest that each media path had when the question was added.
    """

    key: str
    prompt: Text
    completions: Sequence[Text]
    attribute: str = ""
    priority: float | None = None
    tools: list[dict[str, Any]] | None = None
    extra_columns: dict[str, Any] = field(default_factory=dict)
    completion_metadata: Sequence[dict[str, Any]] = ()
    truncated: Sequence[bool] = ()
    media_digests: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_pointwise(self) -> bool:
        return len(self.completions) == 1

    def to_example(self) -> Example:
        """Return the prompt and the completions as an unlabeled example."""
        truncated = tuple(self.truncated) if any(self.truncated) else ()
        return Example(
            self.prompt, tuple(self.completions), tools=self.tools, location=self.key, truncated=truncated
        )


class Vote(NamedTuple):
    """`scores` is in the question's order, and higher is better. A single completion scores 1 or 0.

    `display_order` lists the completions' indices in the order in which the annotator saw them.
    """

    annotator: str
    scores: Sequence[int]
    display_order: Sequence[int]

    def get_preference(self, first: int = 0, second: int = 1) -> float:
        """Return 1 if completion `first` beats `second`, 0 if it loses, and 0.5 for a tie."""
        if self.scores[first] == self.scores[second]:
            return 0.5
        return 1.0 if self.scores[first] > self.scores[second] else 0.0


@dataclass(frozen=True)
class Label:
    """A question with at least one vote."""

    question: Question
    votes: Sequence[Vote]

    @property
    def key(self) -> str:
        return self.question.key

    @property
    def good_fraction(self) -> float:
        """The fraction of annotators who rate a pointwise question's completion good."""
        return fmean(vote.scores[0] for vote in self.votes)

    def compute_preference(self, first: int = 0, second: int = 1) -> float:
        """Return the fraction of annotators who prefer completion `first` to `second`. A tie counts half."""
        return fmean(vote.get_preference(first, second) for vote in self.votes)

    def to_example(self) -> Example:
        """Return the label as training data. An even split on a pointwise question gives no label."""
        question, has_several_votes = self.question, len(self.votes) > 1
        columns = question.extra_columns | {"key": question.key}
        if question.attribute:
            columns["attribute"] = question.attribute
        if has_several_votes:
            columns["labellers"] = [vote.annotator for vote in self.votes]
        else:
            columns["labeller"] = self.votes[0].annotator

        if question.is_pointwise:
            if has_several_votes:
                columns["votes"] = [vote.scores[0] for vote in self.votes]
            is_desirable = None if self.good_fraction == 0.5 else self.good_fraction > 0.5
            return replace(question.to_example(), is_desirable=is_desirable, extra_columns=columns)

        if len(question.completions) > 2:
            columns["group"] = f"{question.key}:{question.attribute}".removesuffix(":")
        pairs = combinations(range(len(question.completions)), 2)
        comparisons = tuple(self._compare_pair(pair) for pair in pairs)
        return replace(
            question.to_example(),
            comparisons=comparisons,
            extra_columns=columns,
            comparison_columns=tuple(map(self._build_comparison_columns, comparisons)),
        )

    def _compare_pair(self, pair: tuple[int, int]) -> Comparison:
        chosen, rejected, preference = make_comparison(self.compute_preference(*pair))
        return Comparison(pair[chosen], pair[rejected], preference)

    def _build_comparison_columns(self, comparison: Comparison) -> dict[str, Any]:
        chosen, rejected, _ = comparison
        columns: dict[str, Any] = {}
        if len(self.votes) > 1:
            columns["votes"] = [vote.get_preference(chosen, rejected) for vote in self.votes]
        if metadata := self.question.completion_metadata:
            columns |= merge_side_columns(metadata[chosen], metadata[rejected])
        return columns
