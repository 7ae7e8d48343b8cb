"""What the actor and the critic minimise on one micro-batch.

Losses and metrics are divided by the size of the whole update. Summed over micro-batches and ranks, they give the
update's value however it was cut. A metric's presence depends on the options alone, so ranks can add them by key.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from async_rlhf.algorithms.actions import ActionLayout, Totals
from async_rlhf.algorithms.correction import before_top_p, importance_weights
from async_rlhf.algorithms.kl import estimate_kl, with_unbiased_gradient
from async_rlhf.algorithms.losses import POLICY_LOSSES, SEQUENCE_LOSSES, value_loss
from async_rlhf.algorithms.plugin import UserFunction
from async_rlhf.algorithms.user_loss import Actions, call_loss
from async_rlhf.options.tree import Options
from async_rlhf.types import Experience


def actor_loss(
    config: Options,
    batch: Sequence[Experience],
    log_probs: Tensor,
    entropy: Tensor | None,
    *,
    kl_coef: float,
    totals: Totals,
    user_loss: UserFunction | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy loss, plus the KL loss, minus the entropy bonus. `entropy` is needed when it has a coefficient."""
    actions = ActionLayout(batch, totals, log_probs.device)
    if any(experience.old_log_probs is not None for experience in batch):
        scored = actions.join(experience.old_log_probs for experience in batch)
    else:
        scored = log_probs.detach()
    reported = actions.join(experience.trajectory.log_probs for experience in batch)
    sampling = before_top_p(reported, scored, _top_p(config, batch, actions))

    # Stale or mismatched samples are corrected exactly once: by a weight on each token, or else inside the ratio.
    by_sequence = config.actor.policy_loss_type in SEQUENCE_LOSSES
    correction = config.algo.advantage.is_correction_level != "off"
    weighted = correction and not by_sequence
    old = sampling if (correction or config.kind.off_policy) and not weighted else scored

    advantages = actions.join(experience.advantages for experience in batch)
    reference = actions.join(experience.ref_log_probs for experience in batch) if config.loss_reads_reference else None
    metrics = {}
    if not config.has_user_loss:
        policy_loss = POLICY_LOSSES[config.actor.policy_loss_type]
        losses, clipped = policy_loss(config.actor, log_probs - old, advantages, actions)
        metrics["ppo_clip_ratio"] = actions.token_share(clipped)
    elif batch:
        assert user_loss and entropy is not None
        # Copies, since these share memory and are read again below, and the function may change them in place.
        given = Actions(
            log_probs,
            entropy.clone(),
            advantages,
            scored.clone(),
            sampling.clone(),
            None if reference is None else reference.clone(),
            actions.sample_mean,
            actions.array,
        )
        losses = call_loss(user_loss, given)
    else:
        losses = log_probs  # it is empty, which a user's function need not expect
    metrics["ppo_kl"] = actions.token_share(old - log_probs)
    metrics["logprob_gap"] = actions.token_share((sampling - scored).abs())
    if weighted:
        weights, outside = importance_weights(config.algo.advantage, scored, sampling, actions)
        losses = weights * losses
        gate_share = actions.sample_share if config.algo.advantage.is_correction_level == "seq" else actions.token_share
        metrics["is_filter_ratio"] = gate_share(outside)
        metrics["vllm_kl"] = actions.token_share(sampling - scored)
    per_sample = by_sequence or config.actor.loss_agg_mode == "seq-mean-token-mean"
    loss = metrics["policy_loss"] = actions.sample_share(losses) if per_sample else actions.token_share(losses)

    if config.kl_in_loss:
        assert reference is not None
        kl = estimate_kl(config.algo.kl.estimator, log_probs, reference)
        if config.algo.kl.unbiased_gradient:
            kl = with_unbiased_gradient(kl, log_probs, reference, sampling if config.kind.off_policy else scored)
        metrics["kl"] = actions.token_share(kl)
        loss = loss + kl_coef * metrics["kl"]

    if config.actor.entropy_coef is not None:
        if entropy is None and batch:
            raise ValueError("actor.entropy_coef is set, so the loss needs the entropy.")
        metrics["entropy_loss"] = actions.token_share(torch.zeros_like(log_probs) if entropy is None else entropy)
        if config.actor.entropy_coef:  # at 0 it is only logged, and its costly backward pass is spared
            loss = loss - config.actor.entropy_coef * metrics["entropy_loss"]

    return loss, {name: value.detach() for name, value in metrics.items()}


def _top_p(config: Options, batch: Sequence[Experience], actions: ActionLayout) -> float | Tensor:
    """The run's top-p, or each action's if an agent chose another."""
    usual = config.rollout.top_p
    unusual = any("top_ps" in sequence.arrays for each in batch for sequence in each.trajectory.sequences)
    return actions.array("top_ps", usual) if unusual else usual


def critic_loss(
    config: Options, batch: Sequence[Experience], values: Tensor, *, totals: Totals
) -> tuple[Tensor, dict[str, Tensor]]:
    actions = ActionLayout(batch, totals, values.device)
    old_values = actions.join(experience.old_values for experience in batch)
    returns = actions.join(experience.returns for experience in batch)
    loss = actions.token_share(value_loss(values, old_values, returns, config.critic.value_clip))
    return loss, {"critic_loss": loss.detach(), "values": actions.token_share(values.detach())}
