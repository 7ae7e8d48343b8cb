"""Per-token estimates of KL(policy || reference), from the log-probs of the sampled tokens alone."""

from collections.abc import Callable

from torch import Tensor

_MAX_KL = 10.0
_MAX_WEIGHT = 10.0


def k1(log_ratio: Tensor) -> Tensor:
    return log_ratio


def k2(log_ratio: Tensor) -> Tensor:
    return log_ratio.square() / 2


def k3(log_ratio: Tensor) -> Tensor:
    # Below this bound the result is capped anyway, and an overflow in exp would make the gradient 0 * inf.
    log_ratio = log_ratio.clamp(min=-_MAX_KL)
    return (-log_ratio).expm1() + log_ratio


KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {"k1": k1, "k2": k2, "k3": k3}


def estimate_kl(estimator: str, log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    return KL_ESTIMATORS[estimator](log_probs - ref_log_probs).clamp(-_MAX_KL, _MAX_KL)


def with_unbiased_gradient(kl: Tensor, log_probs: Tensor, ref_log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """The same values, with the gradient of the true KL for tokens that the old policy sampled.

    That gradient is `(policy / old) * log(policy / reference) * grad log policy`, whichever estimator gave `kl`.
    """
    fixed = log_probs.detach()
    weight = (fixed - old_log_probs).exp().clamp(max=_MAX_WEIGHT)
    return kl.detach() + weight * (fixed - ref_log_probs) * (log_probs - fixed)
