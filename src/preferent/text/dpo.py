"""Direct Preference Optimization (Rafailov et al. 2023) and its variants.

Unlike in the papers, labels may be soft or tied, and all pairs of a ranking share one prompt's weight.
"""

from collections.abc import Iterator

import torch

from preferent.kernels.host_transfer import copy_to_device
from preferent.runs.summary import EvaluationResult, Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import DPOConfig
from preferent.text.data.preference_batch import PreferenceBatch
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.evaluation.offline import HeldOutPairs
from preferent.text.evaluation.policy_comparison import PolicyComparison
from preferent.text.job import TextJob
from preferent.text.modeling.engine import count_completion_tokens
from preferent.text.modeling.reference_log_probs import ReferenceLogProbCache
from preferent.text.variants import VARIANTS


class DPO(TextJob[DPOConfig]):
    command = "dpo"
    data_kinds = ("comparisons",)
    base_lr = 3e-5

    def __init__(self, config: DPOConfig) -> None:
        super().__init__(config)
        self.variant = VARIANTS[config.variant]
        self.apply_defaults(beta=self.variant.beta)
        self.reference_cache = ReferenceLogProbCache(self.dataset.tokenized)

    def on_train_start(self) -> None:
        if self.variant.reference:
            self.reference_cache.populate(self.engine, self.work, self.batch_sampler, self.run)

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        assert self.config.beta
        engine, variant = self.engine, self.variant
        row_indices, rows = self.batch_sampler(step), self.rows(step)
        for indices in self.work.micro_batches(engine, [row.tree for row in rows]):
            trees = [rows[index].tree for index in indices]
            pairs = PreferenceBatch.from_rows([rows[index] for index in indices], len(rows), engine.device)
            lengths = copy_to_device(count_completion_tokens(trees), engine.device)
            scores = log_probs = engine.log_probabilities(trees)  # (num_completions,)
            if variant.reference:
                cache_indices = [row_indices[index] for index in indices]
                scores = log_probs - self.reference_cache.get_log_probs(cache_indices, engine.device)
            margin = pairs.compute_margins(scores / lengths if variant.per_token else scores)  # (num_pairs,)
            mean_log_probs = log_probs / lengths
            chosen_log_probs = mean_log_probs.index_select(0, pairs.chosen)
            rejected_log_probs = mean_log_probs.index_select(0, pairs.rejected)
            loss = variant.loss(margin, pairs.preference, self.config)
            if variant.likelihood:
                # With a soft label, this is the expectation over which completion is preferred.
                preferred_log_probs = torch.lerp(rejected_log_probs, chosen_log_probs, pairs.preference)
                loss = loss - self.config.likelihood_weight * preferred_log_probs
            yield {
                "loss": pairs.compute_weighted_sum(loss),
                "accuracy": pairs.compute_accuracy(margin),
                "margin": pairs.compute_weighted_sum(self.config.beta * margin),
                "chosen_log_probability": pairs.compute_weighted_sum(chosen_log_probs),
                "rejected_log_probability": pairs.compute_weighted_sum(rejected_log_probs),
            }

    def measure(self, rows: list[TokenizedExample]) -> EvaluationResult:
        comparison = PolicyComparison(
            rows, self.dataset, self.get_model_pair(), self.work, self.renderer, self.variant.likelihood
        )
        before, after, lengths, _ = comparison.log_probs
        log_ratios = after - before
        pairs = HeldOutPairs(self.dataset, rows)
        result = pairs.evaluate_scores(log_ratios / lengths if self.variant.per_token else log_ratios)
        if result.estimates:
            result.estimates["likelier_is_chosen_before"] = pairs.estimate_accuracy(before / lengths)
            result.estimates["likelier_is_chosen_after"] = pairs.estimate_accuracy(after / lengths)
        return comparison.check_verdict(result, pairs.chosen_indices)


def train_dpo(config: DPOConfig) -> Summary:
    return DPO(config).execute()
