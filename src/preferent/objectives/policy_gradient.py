"""The losses of PPO (Schulman et al. 2017), elementwise over tensors of one shape.

`log_ratio` is the current policy's log-prob minus that of the policy that sampled the action.
"""

import torch
from torch import Tensor

from preferent.objectives.kl import estimate_kl

MAX_IMPORTANCE_WEIGHT = 2.0


def compute_ppo_clip_loss(
    log_ratio: Tensor, advantages: Tensor, clip_range: float, clip_high: float | None = None
) -> Tensor:
    """The negated clipped surrogate objective. `clip_high` replaces `clip_range` in the upper bound."""
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_range, 1 + (clip_high or clip_range))
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages)


def compute_importance_weights(log_probs: Tensor, sampler_log_probs: Tensor) -> Tensor:
    """Truncated importance sampling: the ratio of the two probabilities, up to `MAX_IMPORTANCE_WEIGHT`."""
    return (log_probs - sampler_log_probs).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)


def compute_ppo_penalty_loss(log_ratio: Tensor, advantages: Tensor, penalty_coef: float) -> Tensor:
    """The negated surrogate objective, with a KL penalty toward the sampling policy instead of clipping."""
    return penalty_coef * estimate_kl(log_ratio) - log_ratio.exp() * advantages


def compute_clipped_value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float
) -> Tensor:
    """Half the larger squared error, of `values` or of `values` clipped to `old_values` ± `clip_range`."""
    clipped_values = old_values + (values - old_values).clamp(-clip_range, clip_range)
    return torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2) / 2
