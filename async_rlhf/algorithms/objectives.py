"""What the actor and the critic minimise on one micro-batch.

Losses and metrics are divided by the size of the whole update. Summed over micro-batches and ranks, they give the
update's value however it was cut. A metric's presence depends on the options alone, so ranks can add them by key.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from async_rlhf.algorithms.actions import Actions, Totals
from async_rlhf.algorithms.correction import importance_weights
from async_rlhf.algorithms.kl import estimate_kl, with_unbiased_gradient
from async_rlhf.algorithms.losses import POLICY_LOSSES, SEQUENCE_LOSSES, value_loss
from async_rlhf.config import Config
from async_rlhf.samples import Experience

__all__ = ["Totals", "actor_loss", "critic_loss", "has_gradient"]


def actor_loss(
    config: Config,
    batch: Sequence[Experience],
    log_probs: Tensor,
    entropy: Tensor | None,
    *,
    kl_coef: float,
    totals: Totals,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy loss, plus the KL loss, minus the entropy bonus. `entropy` is needed when it has a coefficient."""
    actions = Actions(batch, totals, log_probs.device)
    sampling = actions.join(experience.trajectory.log_probs for experience in batch)
    if any(experience.old_log_probs is not None for experience in batch):
        scored = actions.join(experience.old_log_probs for experience in batch)
    else:
        scored = log_probs.detach()

    # Stale or mismatched samples are corrected exactly once: by a weight on each token, or else inside the ratio.
    by_sequence = config.actor.policy_loss_type in SEQUENCE_LOSSES
    correction = config.algo.advantage.is_correction_level != "off"
    weighted = correction and not by_sequence
    old = sampling if (correction or config.staleness > 0) and not weighted else scored

    advantages = actions.join(experience.advantages for experience in batch)
    losses, clipped = POLICY_LOSSES[config.actor.policy_loss_type](config.actor, log_probs - old, advantages, actions)
    metrics = {
        "ppo_clip_ratio": actions.token_share(clipped),
        "ppo_kl": actions.token_share(old - log_probs),
        "logprob_gap": actions.token_share((sampling - scored).abs()),
    }
    if weighted:
        weights, outside = importance_weights(config.algo.advantage, scored, sampling, actions)
        losses = weights * losses
        gate_share = actions.sample_share if config.algo.advantage.is_correction_level == "seq" else actions.token_share
        metrics["is_filter_ratio"] = gate_share(outside)
        metrics["vllm_kl"] = actions.token_share(sampling - scored)
    per_sample = by_sequence or config.actor.loss_agg_mode == "seq-mean-token-mean"
    loss = metrics["policy_loss"] = actions.sample_share(losses) if per_sample else actions.token_share(losses)

    if _has_kl_loss(config):
        reference = actions.join(experience.ref_log_probs for experience in batch)
        kl = estimate_kl(config.algo.kl.estimator, log_probs, reference)
        if config.algo.kl.unbiased_gradient:
            kl = with_unbiased_gradient(kl, log_probs, reference, sampling if config.staleness > 0 else scored)
        metrics["kl"] = actions.token_share(kl)
        loss = loss + kl_coef * metrics["kl"]

    if config.actor.entropy_coef is not None:
        if entropy is None and batch:
            raise ValueError("actor.entropy_coef is set, so the loss needs the entropy.")
        metrics["entropy_loss"] = actions.token_share(torch.zeros_like(log_probs) if entropy is None else entropy)
        if config.actor.entropy_coef:  # at 0 it is only logged, and its costly backward pass is spared
            loss = loss - config.actor.entropy_coef * metrics["entropy_loss"]

    return loss, {name: value.detach() for name, value in metrics.items()}


def critic_loss(
    config: Config, batch: Sequence[Experience], values: Tensor, *, totals: Totals
) -> tuple[Tensor, dict[str, Tensor]]:
    actions = Actions(batch, totals, values.device)
    old_values = actions.join(experience.old_values for experience in batch)
    returns = actions.join(experience.returns for experience in batch)
    loss = actions.token_share(value_loss(values, old_values, returns, config.critic.value_clip))
    return loss, {"critic_loss": loss.detach(), "values": actions.token_share(values.detach())}


def has_gradient(config: Config, experience: Experience) -> bool:
    """False when the sample provably adds nothing to the actor's gradient."""
    if config.actor.aux_loss_coef:  # the routers learn from every token, even from a prompt
        return True
    if _has_kl_loss(config) or config.actor.entropy_coef:
        return len(experience.advantages) > 0
    return bool(experience.advantages.any())


def _has_kl_loss(config: Config) -> bool:
    return config.has_reference and not config.kl_in_reward
