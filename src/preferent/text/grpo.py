"""Group Relative Policy Optimization (Shao et al. 2024): PPO's clipped loss, with the group mean as baseline.

Unlike in the paper, the default loss is a mean over all completion tokens of the step. A mean per completion
would favor long incorrect completions.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from preferent.objectives import grpo_variants
from preferent.objectives.advantages import GroupAdvantage, compute_group_advantages
from preferent.objectives.grpo_variants import PolicyLoss, PolicyLossInputs
from preferent.objectives.kl import estimate_kl
from preferent.runs.summary import Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import GRPOConfig
from preferent.text.online_job import OnlineJob
from preferent.text.rollout.batch import RolloutBatch, RolloutMicroBatch
from preferent.text.rollout.trajectory import RolloutGroup


class GRPOVariant(NamedTuple):
    """A loss, and its defaults. Without `clip_high`, the clip range is symmetric."""

    compute_loss: Callable[[PolicyLossInputs], PolicyLoss]
    advantage: GroupAdvantage = "standardised"
    clip: float | None = 0.2
    clip_high: float | None = None


GRPO_VARIANTS = {
    "dapo": GRPOVariant(grpo_variants.compute_dapo_loss),
    "dr-grpo": GRPOVariant(grpo_variants.compute_dr_grpo_loss, advantage="mean"),
    "gspo": GRPOVariant(grpo_variants.compute_gspo_loss, clip=3e-4, clip_high=4e-4),
    "cispo": GRPOVariant(grpo_variants.compute_cispo_loss, clip=None, clip_high=4.0),
}


class GRPO[ConfigType: GRPOConfig](OnlineJob[ConfigType]):
    command = "grpo"
    base_lr = 8e-5
    default_kl_coef = 0.05  # The penalty is relative to advantages of unit variance, not to raw rewards.

    def __init__(self, config: ConfigType) -> None:
        super().__init__(config)
        self._variant = variant = GRPO_VARIANTS[config.variant]
        self.apply_defaults(advantage=variant.advantage if config.has_reward else None, clip=variant.clip)
        self.clip_low = self.config.clip or 1.0
        self.clip_high = config.clip_high or config.clip or variant.clip_high or self.clip_low

    def compute_advantages(self, rewards: Tensor) -> Tensor:
        return compute_group_advantages(rewards, self.config.advantage or self._variant.advantage)

    def has_gradient(self, scores: Tensor) -> bool:
        return bool(self.kl_coef or scores.any())

    def resample_constant_groups(self, groups: list[RolloutGroup], rollout_index: int) -> list[RolloutGroup]:
        """Dynamic sampling (DAPO, Yu et al. 2025): replace each group whose rewards are all equal."""
        for attempt in range(1, self.config.resample + 1):
            has_variance = self.compute_advantages(self.compute_rewards(groups)).any(1).tolist()
            if all(has_variance):
                break
            rng = np.random.default_rng([self.config.seed, rollout_index, attempt])
            indices = rng.choice(self.dataset.train_indices, has_variance.count(False), replace=False)
            rows = self.dataset.tokenized.get_rows(indices.tolist())
            replacements = iter(self.collect_groups(rows, rollout_index, attempt))
            groups = [
                group if is_retained else next(replacements)
                for group, is_retained in zip(groups, has_variance, strict=True)
            ]
        return groups

    def prepare_rollout(self, rollout: RolloutBatch) -> None:
        is_constant = ~rollout.scores.any(1)
        rollout.metrics["equal_groups"] = float(is_constant.float().mean())

    def loss(self, micro_batch: RolloutMicroBatch) -> MicroBatchMetrics:
        log_probs = self.engine.compute_token_log_probs(micro_batch.sequences, self.config.temperature)
        return self.compute_reward_loss(micro_batch, log_probs)

    def compute_reward_loss(self, micro_batch: RolloutMicroBatch, log_probs: Tensor) -> dict[str, Tensor]:
        """Return the variant's loss with the KL penalty, and its metrics. `log_probs` is (num_tokens,)."""
        config, repeat_per_token = self.config, micro_batch.repeat_per_token
        old_log_probs = micro_batch.record_old_log_probs(log_probs)
        inputs = PolicyLossInputs(
            log_probs=log_probs,
            old_log_probs=old_log_probs,
            advantages=repeat_per_token(micro_batch.scores),
            completion_lengths=repeat_per_token(micro_batch.length_tensor),
            sum_over_completion=lambda values: repeat_per_token(micro_batch.sum_per_completion(values)),
            clip_low=self.clip_low,
            clip_high=self.clip_high,
            token_count=micro_batch.rollout_token_count,
            completion_count=micro_batch.rollout_completion_count,
            max_completion_length=config.max_new_tokens * (config.max_turns if config.uses_tools else 1),
        )
        token_losses, normalizer, is_clipped = self._variant.compute_loss(inputs)
        metrics = {}
        if micro_batch.reference_log_probs is not None:
            kl_estimates = estimate_kl(micro_batch.reference_log_probs - log_probs)
            token_losses = token_losses + self.kl_coef * kl_estimates
            kl = micro_batch.compute_reference_log_ratio(old_log_probs)
            metrics["kl"] = kl.sum() / micro_batch.rollout_completion_count
        if config.updates > 1:
            metrics["clipped_share"] = is_clipped.sum() / micro_batch.rollout_token_count
        return {"loss": (micro_batch.apply_importance_weights(token_losses) / normalizer).sum(), **metrics}


def train_grpo(config: GRPOConfig) -> Summary:
    return GRPO(config).execute()
