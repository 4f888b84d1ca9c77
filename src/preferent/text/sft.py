"""Supervised fine-tuning: the negative log-likelihood of the assistant's tokens, averaged over the step."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from torch import Tensor

from preferent.common.statistics import NON_NEGATIVE, estimate_mean
from preferent.runs.summary import EvaluationResult, Summary, format_change, format_estimate
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import SFTConfig
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.evaluation.held_out_rows import record_loss_results
from preferent.text.evaluation.policy_comparison import PolicyComparison
from preferent.text.job import TextJob
from preferent.text.modeling.engine import Engine, count_completion_tokens


def compute_nll_losses(engine: Engine, batcher: MicroBatcher, trees: list[PrefixTree]) -> Iterator[Tensor]:
    """Yield each micro-batch's term of the mean negative log-likelihood per token of `trees`."""
    token_count = sum(count_completion_tokens(trees))
    for indices in batcher.micro_batches(engine, trees):
        yield -engine.log_probabilities([trees[index] for index in indices]).sum() / token_count


class SFT(TextJob[SFTConfig]):
    command = "sft"
    data_kinds = ("demonstrations", "comparisons", "good/bad")
    base_lr = 2e-4
    tokenization_options: ClassVar = {"best_only": True}

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        trees = [row.tree for row in self.rows(step)]
        return ({"loss": loss} for loss in compute_nll_losses(self.engine, self.work, trees))

    def measure(self, rows: list[TokenizedExample]) -> EvaluationResult:
        comparison = PolicyComparison(
            rows, self.dataset, self.get_model_pair(), self.work, self.renderer, has_sft_loss=True
        )
        before, after, lengths, clusters = comparison.log_probs
        loss_before = estimate_mean(-before / lengths, clusters, lengths, NON_NEGATIVE)
        loss = estimate_mean(-after / lengths, clusters, lengths, NON_NEGATIVE)
        loss_change = estimate_mean((before - after) / lengths, clusters, lengths)
        reason = (
            f"the held-out loss went {format_change(loss_before.value, loss.value)} per token, "
            f"a change of {format_estimate(*loss_change)}."
        )
        result = EvaluationResult(
            loss_change.high < 0,
            reason,
            {"loss_before": loss_before, "loss": loss, "loss_change": loss_change},
            held_out=record_loss_results(self.dataset, rows, comparison.log_probs),
        )
        return comparison.check_verdict(result, np.arange(len(lengths)))


def train_sft(config: SFTConfig) -> Summary:
    return SFT(config).execute()
