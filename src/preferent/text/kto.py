"""Kahneman-Tversky Optimization (Ethayarajh et al. 2024), for completions with binary labels.

The KL baseline is estimated over the whole optimizer step, on each prompt with another row's completion.
That pairing is fixed for the run, so that its reference log-probs are computed once.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from preferent.kernels.host_transfer import copy_to_device
from preferent.objectives.preference import compute_kto_loss, compute_win_score
from preferent.runs.summary import EvaluationResult, Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import KTOConfig
from preferent.text.data.prefix_tree import PrefixTree, TokenSequence
from preferent.text.data.tokenized_dataset import TokenizedDataset, TokenizedExample
from preferent.text.evaluation.offline import evaluate_auc
from preferent.text.evaluation.policy_comparison import PolicyComparison
from preferent.text.job import TextJob
from preferent.text.modeling.reference_log_probs import ReferenceLogProbCache


class MismatchedRows:
    """Pairs the prompt of each training row with the completion of another, in one random cycle."""

    def __init__(self, dataset: TokenizedDataset, train_indices: np.ndarray, seed: int) -> None:
        self._dataset = dataset
        permutation = np.random.default_rng(seed).permutation(train_indices)
        self._completion_rows = np.zeros(len(dataset), int)
        self._completion_rows[permutation] = np.roll(permutation, 1)

    def build_trees(self, row_indices: Sequence[int]) -> list[PrefixTree]:
        return [[self._build_sequence(row_index)] for row_index in row_indices]

    def _build_sequence(self, row_index: int) -> TokenSequence:
        prompt = self._dataset[row_index].tree[0]
        completion = self._dataset[self._completion_rows[row_index]].tree[0]
        prompt_stop, completion_start = prompt.loss_start, completion.loss_start
        ids = np.concatenate([prompt.ids[:prompt_stop], completion.ids[completion_start:]])
        loss_mask = np.concatenate([prompt.scored[:prompt_stop], completion.scored[completion_start:]])
        return TokenSequence(ids, loss_mask).truncate(self._dataset.max_length)


class KTO(TextJob[KTOConfig]):
    command = "kto"
    data_kinds = ("good/bad",)
    base_lr = 3e-5

    def __init__(self, config: KTOConfig) -> None:
        super().__init__(config)
        tokenized, train_indices = self.dataset.tokenized, self.dataset.train_indices
        self.desirable_weight = config.good_weight or _compute_balancing_weight(tokenized, train_indices)
        self.mismatched_rows = MismatchedRows(tokenized, train_indices, config.seed)
        self.reference_cache = ReferenceLogProbCache(tokenized)
        self.mismatched_reference_cache = ReferenceLogProbCache(
            tokenized, "reference-mismatched", self.mismatched_rows.build_trees
        )

    def on_train_start(self) -> None:
        for cache in (self.reference_cache, self.mismatched_reference_cache):
            cache.populate(self.engine, self.work, self.batch_sampler, self.run)

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        engine, row_indices, rows = self.engine, self.batch_sampler(step), self.rows(step)
        kl_baseline = self._estimate_kl_baseline(row_indices)
        for indices in self.work.micro_batches(engine, [row.tree for row in rows]):
            is_desirable = copy_to_device([rows[index].is_desirable for index in indices], engine.device)
            log_probs = engine.log_probabilities([rows[index].tree for index in indices])
            cache_indices = [row_indices[index] for index in indices]
            log_ratio = log_probs - self.reference_cache.get_log_probs(cache_indices, engine.device)
            loss = compute_kto_loss(log_ratio, is_desirable, kl_baseline, self.config.beta)
            yield {
                "loss": (loss * torch.where(is_desirable, self.desirable_weight, 1.0)).sum() / len(rows),
                "accuracy": compute_win_score(0.5 - loss).sum() / len(rows),
                "drift": kl_baseline * len(indices) / len(rows),
            }

    @torch.no_grad()
    def _estimate_kl_baseline(self, row_indices: list[int]) -> torch.Tensor:
        """The estimate stays on the device, so the host does not wait for these passes."""
        engine, trees = self.engine, self.mismatched_rows.build_trees(row_indices)
        log_ratio_sum = torch.zeros((), device=engine.device)
        for indices in self.work.micro_batches(engine, trees):
            log_probs = engine.log_probabilities([trees[index] for index in indices])
            cache_indices = [row_indices[index] for index in indices]
            reference_log_probs = self.mismatched_reference_cache.get_log_probs(cache_indices, engine.device)
            log_ratio_sum += (log_probs - reference_log_probs).sum()
        self.runtime.join_pending_passes()
        return self.runtime.distributed.all_reduce_sum(log_ratio_sum) / len(trees)

    def measure(self, rows: list[TokenizedExample]) -> EvaluationResult:
        comparison = PolicyComparison(
            rows, self.dataset, self.get_model_pair(), self.work, self.renderer, has_sft_loss=False
        )
        result = evaluate_auc(self.dataset, rows, comparison.log_probs.after - comparison.log_probs.before)
        return comparison.check_verdict(result, np.flatnonzero([bool(row.is_desirable) for row in rows]))


def _compute_balancing_weight(dataset: TokenizedDataset, row_indices: np.ndarray) -> float:
    """Return the weight of a desirable row that gives both classes the same total weight."""
    desirable_count = sum(bool(dataset[index].is_desirable) for index in row_indices.tolist())
    undesirable_count = len(row_indices) - desirable_count
    return undesirable_count / max(desirable_count, 1) if undesirable_count else 1.0


def train_kto(config: KTOConfig) -> Summary:
    return KTO(config).execute()
