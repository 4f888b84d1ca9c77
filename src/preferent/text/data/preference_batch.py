"""The comparisons of a micro-batch, as tensors that index its completions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from preferent.kernels.host_transfer import copy_to_device
from preferent.objectives.preference import compute_win_score
from preferent.text.data.tokenized_dataset import TokenizedExample


class PreferenceBatch(NamedTuple):
    """Each field is (num_pairs,). `chosen` and `rejected` index the completions of all rows, in order."""

    chosen: Tensor
    rejected: Tensor
    preference: Tensor
    weight: Tensor

    @classmethod
    def from_rows(
        cls, rows: Sequence[TokenizedExample], step_row_count: int, device: torch.device
    ) -> PreferenceBatch:
        """Each row has a total weight of 1 / `step_row_count`, however many comparisons it has."""
        pairs, offset = [], 0
        for row in rows:
            weight = 1 / (len(row.comparisons) * step_row_count)
            pairs += [
                (offset + chosen, offset + rejected, preference, weight)
                for chosen, rejected, preference in row.comparisons
            ]
            offset += row.completion_count
        chosen_indices, rejected_indices, preferences, weights = copy_to_device(pairs, device).T
        return cls(chosen_indices.long(), rejected_indices.long(), preferences, weights)

    def compute_margins(self, scores: Tensor) -> Tensor:
        """Map (num_completions,) `scores` to (num_pairs,) differences of chosen and rejected."""
        return scores.index_select(0, self.chosen) - scores.index_select(0, self.rejected)

    def compute_weighted_sum(self, values: Tensor) -> Tensor:
        """Return this micro-batch's term of the step's mean of the (num_pairs,) `values`."""
        return (values * self.weight).sum()

    def compute_accuracy(self, margin: Tensor) -> Tensor:
        """A tie, in the label or in `margin`, counts as 0.5."""
        return self.compute_weighted_sum(compute_win_score(margin * (self.preference - 0.5)))
