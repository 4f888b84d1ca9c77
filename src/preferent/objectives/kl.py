"""The KL divergence, its estimator, and adaptive KL coefficients."""

from torch import Tensor

_MIN_PENALTY_COEF, _MAX_PENALTY_COEF = 1e-3, 1e3


def estimate_kl(log_ratio: Tensor) -> Tensor:
    """The non-negative k3 estimate of KL(p || q). `log_ratio` is log q - log p at samples of p."""
    return log_ratio.expm1() - log_ratio


def compute_exact_kl(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    """KL(p || q) between the distributions along the last dimension. `log_probs` is log p."""
    return (log_probs.exp() * (log_probs - other_log_probs)).sum(-1)


def update_kl_coef(kl_coef: float, observed_kl: float, target_kl: float, max_change: float) -> float:
    """Increase `kl_coef` if `observed_kl` exceeds `target_kl`, and decrease it otherwise.

    One update multiplies or divides `kl_coef` by at most `1 + max_change`.
    """
    error = max(-1.0, min(1.0, 2 * (observed_kl / target_kl - 1)))
    return kl_coef * (1 + max_change) ** error


def update_penalty_coef(penalty_coef: float, observed_kl: float, target_kl: float) -> float:
    """Adapt the coefficient of PPO's KL-penalty loss, within bounds from which it can recover quickly."""
    penalty_coef = update_kl_coef(penalty_coef, observed_kl, target_kl, max_change=1.0)
    return min(max(penalty_coef, _MIN_PENALTY_COEF), _MAX_PENALTY_COEF)
