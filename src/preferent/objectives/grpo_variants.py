"""The policy losses of `grpo --variant`, on the concatenated sampled tokens of several completions."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from preferent.objectives.policy_gradient import compute_ppo_clip_loss


class PolicyLossInputs(NamedTuple):
    """The counts cover the whole optimizer step, so that the losses of its micro-batches add up."""

    log_probs: Tensor  # (num_tokens,)
    old_log_probs: Tensor  # (num_tokens,), of the policy before its first update on these completions
    advantages: Tensor  # (num_tokens,)
    completion_lengths: Tensor  # (num_tokens,), the length of each token's completion
    # Maps (num_tokens,) to (num_tokens,): the sum over each token's completion.
    sum_over_completion: Callable[[Tensor], Tensor]
    clip_low: float
    clip_high: float
    token_count: int
    completion_count: int
    max_completion_length: int


class PolicyLoss(NamedTuple):
    """The loss is `(token_losses / normalizer).sum()`. Each tensor is (num_tokens,)."""

    token_losses: Tensor
    normalizer: Tensor | int
    is_clipped: Tensor


def compute_dapo_loss(inputs: PolicyLossInputs) -> PolicyLoss:
    """DAPO (Yu et al. 2025): PPO's clipped loss, as a mean over all tokens."""
    return _clip_ratios(inputs, inputs.log_probs - inputs.old_log_probs, inputs.token_count)


def compute_dr_grpo_loss(inputs: PolicyLossInputs) -> PolicyLoss:
    """Dr. GRPO (Liu et al. 2025): PPO's clipped loss, with a normalizer that no sampled length affects."""
    normalizer = inputs.completion_count * inputs.max_completion_length
    return _clip_ratios(inputs, inputs.log_probs - inputs.old_log_probs, normalizer)


def compute_gspo_loss(inputs: PolicyLossInputs) -> PolicyLoss:
    """GSPO (Zheng et al. 2025): one ratio per completion, the geometric mean of its tokens' ratios."""
    log_ratio_sums = inputs.sum_over_completion(inputs.log_probs - inputs.old_log_probs)
    lengths = inputs.completion_lengths
    return _clip_ratios(inputs, log_ratio_sums / lengths, inputs.completion_count * lengths)


def compute_cispo_loss(inputs: PolicyLossInputs) -> PolicyLoss:
    """CISPO (MiniMax 2025): REINFORCE weighted by the truncated ratio, so every token has a gradient."""
    ratio, max_ratio = (inputs.log_probs.detach() - inputs.old_log_probs).exp(), 1 + inputs.clip_high
    token_losses = -ratio.clamp(max=max_ratio) * inputs.advantages * inputs.log_probs
    return PolicyLoss(token_losses, inputs.token_count, ratio > max_ratio)


def _clip_ratios(inputs: PolicyLossInputs, log_ratio: Tensor, normalizer: Tensor | int) -> PolicyLoss:
    token_losses = compute_ppo_clip_loss(log_ratio, inputs.advantages, inputs.clip_low, inputs.clip_high)
    ratio_change = log_ratio.detach().expm1()
    is_clipped = (ratio_change < -inputs.clip_low) | (ratio_change > inputs.clip_high)
    return PolicyLoss(token_losses, normalizer, is_clipped)
