"""Proximal Policy Optimization, as in InstructGPT (Ouyang et al. 2022).

Unlike in the paper, the value function is a head on the policy's hidden states rather than a second model,
and every update uses the whole rollout.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from preferent.data.reader import read_dataset
from preferent.kernels.host_transfer import copy_to_device
from preferent.objectives.advantages import compute_gae
from preferent.objectives.kl import estimate_kl, update_kl_coef, update_penalty_coef
from preferent.objectives.policy_gradient import (
    compute_clipped_value_loss,
    compute_ppo_clip_loss,
    compute_ppo_penalty_loss,
)
from preferent.runs.batch_sampler import BatchSampler
from preferent.runs.summary import Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import PPOConfig
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.data.splits import describe_dropped_rows
from preferent.text.data.tokenized_dataset import TokenizedDataset
from preferent.text.online_job import OnlineJob
from preferent.text.rollout.batch import RolloutBatch, RolloutMicroBatch
from preferent.text.sft import compute_nll_losses

# The KL per token from the sampling policy that `--surrogate penalty` targets, as in the PPO paper.
_TARGET_UPDATE_KL = 0.01
_MAX_KL_COEF_CHANGE = 0.1
_WHITENING_EPSILON = 1e-8


class PPO(OnlineJob[PPOConfig]):
    command = "ppo"
    base_lr = 8e-5
    has_value_head = True

    def __init__(self, config: PPOConfig) -> None:
        pretraining_data = None if config.pretrain_data is None else read_dataset(config.pretrain_data)
        super().__init__(config)
        self._set_coefficients(self.kl_coef, penalty_coef=1.0)
        self.fingerprints["pretrain_data"] = pretraining_data.fingerprint if pretraining_data else None
        self._pretraining: tuple[TokenizedDataset, BatchSampler] | None = None
        if pretraining_data:
            pretraining_data.require_kind("demonstrations", command="ppo --pretrain-data")
            documents = TokenizedDataset(pretraining_data, self.renderer, self.requested_max_length)
            self.notes += describe_dropped_rows(pretraining_data, documents)
            self._pretraining = (
                documents,
                BatchSampler(np.arange(len(documents)), config.batch_size, config.seed),
            )

    def prepare_rollout(self, rollout: RolloutBatch) -> None:
        rollout.metrics["beta"], _ = self._get_coefficients()
        # Whitening needs every advantage before the first backward pass, so only it costs an extra pass.
        if self.config.whiten and rollout.token_count:
            for micro_batch in rollout.micro_batches:
                self._set_critic_targets(micro_batch, *self.compute_log_probs_and_values(micro_batch))
            self._whiten_advantages(rollout)

    def loss(self, micro_batch: RolloutMicroBatch) -> MicroBatchMetrics:
        config, token_count = self.config, micro_batch.rollout_token_count
        log_probs, values = self.compute_log_probs_and_values(micro_batch)
        if micro_batch.token_advantages is None:
            self._set_critic_targets(micro_batch, log_probs.detach(), values.detach())
        advantages, old_values, returns = (
            micro_batch.token_advantages,
            micro_batch.old_values,
            micro_batch.returns,
        )
        assert advantages is not None and old_values is not None and returns is not None
        old_log_probs = micro_batch.record_old_log_probs(log_probs)
        log_ratio = log_probs - old_log_probs
        if config.surrogate == "clip":
            policy_losses = compute_ppo_clip_loss(log_ratio, advantages, config.clip)
        else:
            _, penalty_coef = self._get_coefficients()
            policy_losses = compute_ppo_penalty_loss(log_ratio, advantages, penalty_coef)
        policy_loss = micro_batch.apply_importance_weights(policy_losses).sum() / token_count
        value_loss = compute_clipped_value_loss(values, old_values, returns, config.clip).sum() / token_count
        metrics = {"loss": policy_loss + config.value_weight * value_loss}
        if self.kl_coef:
            kl = micro_batch.compute_reference_log_ratio(old_log_probs)
            metrics["kl"] = kl.sum() / micro_batch.rollout_completion_count
        return {**metrics, "value_loss": value_loss, "update_kl": estimate_kl(log_ratio).sum() / token_count}

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        kl_sums = torch.zeros(2, device=self.engine.device)
        for metrics in super().losses(step):
            for index, name in enumerate(("kl", "update_kl")):
                kl_sums[index] += torch.as_tensor(metrics.get(name, 0.0)).detach()
            yield metrics
        if self._pretraining:
            for loss in compute_nll_losses(self.engine, self.work, self._get_pretraining_trees(step)):
                yield {"loss": self.config.pretrain_weight * loss, "pretrain_loss": loss}
        if step % self.config.updates == 0:
            self.runtime.join_pending_passes()
            self._update_coefficients(*self.runtime.distributed.all_reduce_sum(kl_sums).tolist())

    def count_micro_batches(self) -> int:
        return 0 if self._pretraining else super().count_micro_batches()

    def get_step_trees(self, step: int) -> list[PrefixTree]:
        return super().get_step_trees(step) + self._get_pretraining_trees(step)

    def _get_pretraining_trees(self, step: int) -> list[PrefixTree]:
        if not self._pretraining:
            return []
        documents, batch_sampler = self._pretraining
        return [row.tree for row in documents.get_rows(batch_sampler(step))]

    def _set_critic_targets(self, micro_batch: RolloutMicroBatch, log_probs: Tensor, values: Tensor) -> None:
        """`log_probs` and `values`, (num_tokens,), are those before the first update."""
        config, (kl_coef, _) = self.config, self._get_coefficients()
        kl_rewards = -kl_coef * micro_batch.compute_reference_log_ratio(log_probs)
        advantages = compute_token_advantages(
            micro_batch.scores, kl_rewards, values, micro_batch.lengths, config.gamma, config.gae_lambda
        )
        micro_batch.old_log_probs, micro_batch.old_values = log_probs, values
        micro_batch.token_advantages, micro_batch.returns = advantages, advantages + values

    def _whiten_advantages(self, rollout: RolloutBatch) -> None:
        """Normalize the advantages to zero mean and unit variance over the tokens of all ranks."""
        all_advantages = [
            micro_batch.token_advantages
            for micro_batch in rollout.micro_batches
            if micro_batch.token_advantages is not None
        ]
        moments = torch.zeros(2, device=self.engine.device)
        for advantages in all_advantages:
            moments += torch.stack([advantages.sum(), advantages.square().sum()])
        self.runtime.join_pending_passes()
        mean, mean_square = self.runtime.distributed.all_reduce_sum(moments) / rollout.token_count
        std = ((mean_square - mean**2).clamp(min=0) + _WHITENING_EPSILON).sqrt()
        for advantages in all_advantages:
            advantages.sub_(mean).div_(std)

    def _update_coefficients(self, reference_kl: float, update_kl: float) -> None:
        kl_coef, penalty_coef = self._get_coefficients()
        if self.config.target_kl:
            kl_coef = update_kl_coef(kl_coef, reference_kl, self.config.target_kl, _MAX_KL_COEF_CHANGE)
        self._set_coefficients(kl_coef, update_penalty_coef(penalty_coef, update_kl, _TARGET_UPDATE_KL))

    def _get_coefficients(self) -> tuple[float, float]:
        """Return the current coefficients of the KL from the reference, and from the sampling policy."""
        kl_coef, penalty_coef = self.memory["coefficients"].tolist()
        return kl_coef, penalty_coef

    def _set_coefficients(self, kl_coef: float, penalty_coef: float) -> None:
        self.memory["coefficients"] = torch.tensor([kl_coef, penalty_coef], dtype=torch.float64)


def compute_token_advantages(
    scores: Tensor, token_rewards: Tensor, values: Tensor, lengths: list[int], gamma: float, gae_lambda: float
) -> Tensor:
    """Return GAE advantages, (num_tokens,), for concatenated completions of these `lengths`.

    `scores`, (num_completions,), are added to `token_rewards` at each completion's last token. The episode
    terminates there even if the completion was truncated.
    """
    steps, last_steps = np.arange(max(lengths))[:, None], np.array(lengths) - 1
    completion_indices, token_steps = np.nonzero((steps <= last_steps).T)
    padded_indices = copy_to_device(token_steps * len(lengths) + completion_indices, values.device)
    dones = copy_to_device(steps >= last_steps, values.device)  # (max_length, num_completions)
    rewards, values = (
        tensor.new_zeros(dones.numel()).index_copy(0, padded_indices, tensor).view(dones.shape)
        for tensor in (token_rewards, values)
    )
    # In the padding, every step is terminal and affects no other.
    advantages = compute_gae(
        rewards + scores * dones, values, values.roll(-1, 0) * ~dones, dones, gamma, gae_lambda
    )
    return advantages.flatten().index_select(0, padded_indices)


def train_ppo(config: PPOConfig) -> Summary:
    return PPO(config).execute()
