"""REINFORCE with a value baseline, as in RLAIF (Lee et al. 2023).

A completion's return is (1 - kl_coef) * reward - kl_coef * KL, undiscounted. The paper has a separate value
model. Here the value head reads the policy's hidden states, so one forward pass serves both.
"""

from preferent.runs.summary import Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import ReinforceConfig
from preferent.text.online_job import OnlineJob
from preferent.text.rollout.batch import RolloutMicroBatch


class Reinforce(OnlineJob[ReinforceConfig]):
    command = "reinforce"
    base_lr = 8e-5
    has_value_head = True

    def loss(self, micro_batch: RolloutMicroBatch) -> MicroBatchMetrics:
        log_probs, values = self.compute_log_probs_and_values(micro_batch)
        old_log_probs = micro_batch.record_old_log_probs(log_probs)
        kl = micro_batch.sum_per_completion(micro_batch.compute_reference_log_ratio(old_log_probs))
        returns = (1 - self.kl_coef) * micro_batch.scores - self.kl_coef * kl
        advantages = micro_batch.repeat_per_token(returns) - values
        value_loss = advantages.square().sum() / (2 * micro_batch.rollout_token_count)
        policy_losses = micro_batch.apply_importance_weights(-log_probs * advantages.detach())
        policy_loss = policy_losses.sum() / micro_batch.rollout_token_count
        return {
            "loss": policy_loss + self.config.value_weight * value_loss,
            **({"kl": kl.sum() / micro_batch.rollout_completion_count} if self.kl_coef else {}),
            "value_loss": value_loss,
        }


def train_reinforce(config: ReinforceConfig) -> Summary:
    return Reinforce(config).execute()
