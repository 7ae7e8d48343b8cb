"""What a user's `loss` is given, and the check of what it returns."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from async_rlhf.algorithms.plugin import UserFunction, call, described, misfit, title
from async_rlhf.errors import OptionsError
from async_rlhf.options.tree import Options

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Actions:
    """The sampled tokens of one micro-batch, sample after sample. Each tensor is flat, with an entry per token."""

    log_probs: Tensor  # under the weights being trained; it carries the gradient
    entropy: Tensor  # of the policy at that token; it carries a gradient too
    advantages: Tensor
    old_log_probs: Tensor  # under the actor's weights before this step's first update
    sampling_log_probs: Tensor  # under the weights that sampled the token, which are older in async mode
    ref_log_probs: Tensor | None  # None if the run has no reference model
    sample_mean: Callable[[Tensor], Tensor]  # gives each token the mean of a tensor over that token's sample
    array: Callable[..., Tensor]  # array(name, default=None) gives one of the arrays that came with the sampled tokens


def call_loss(function: UserFunction, actions: Actions) -> Tensor:
    """The loss of each action."""
    # A constant loss must still reach the backward pass, in which the other ranks wait for this one.
    return _checked(function, actions) + 0 * actions.log_probs


def try_loss(function: UserFunction, config: Options, device: torch.device) -> None:
    """Call the function on a made-up sample, so that a fault shows before the first rollout."""
    log_probs = torch.linspace(-3, -0.5, 7, device=device).requires_grad_()
    fixed = log_probs.detach()
    asked: list[str] = []

    def array(name: str, default: object = None) -> Tensor:
        asked.append(name)
        raise LookupError(name)

    actions = Actions(
        log_probs=log_probs,
        entropy=-log_probs,
        advantages=fixed + 2,
        old_log_probs=fixed.clone(),
        sampling_log_probs=fixed.clone(),
        ref_log_probs=fixed - 0.1 if config.has_reference else None,
        sample_mean=lambda values: values.mean().expand_as(values),
        array=array,
    )
    with torch.enable_grad():
        try:
            losses = _checked(function, actions)
        except OptionsError:
            if asked:  # only the first rollout shows which arrays there are, and their shapes
                return
            raise
        if not losses.requires_grad:
            logger.warning("%s has no gradient. Compute it from actions.log_probs, in torch.", title(function, "loss"))
            return
        try:
            [gradient] = torch.autograd.grad(losses.sum(), log_probs, materialize_grads=True)
        except RuntimeError as error:
            cause = str(error).partition(" Hint:")[0]
            raise misfit(function, "loss", f"fails in the backward pass: {cause}") from error
    if not (losses.isfinite().all() and gradient.isfinite().all()):  # the run's own numbers may be kinder
        problem = "or its gradient is not finite on made-up numbers, with advantages from -1 to 1.5"
        logger.warning("%s %s. Such updates are skipped.", title(function, "loss"), problem)


def _checked(function: UserFunction, actions: Actions) -> Tensor:
    lacks_reference = actions.ref_log_probs is None
    hint = "actions.ref_log_probs is None, since --algo.kl.init_coef is 0." if lacks_reference else ""
    losses = call(function, "loss", actions, hint)
    if not isinstance(losses, Tensor) or losses.shape != actions.log_probs.shape:
        raise misfit(
            function,
            "loss",
            f"must return a tensor with an entry per token, of shape {tuple(actions.log_probs.shape)}, but gave "
            f"{described(losses)}. Leave the averaging to --actor.loss_agg_mode.",
        )
    return losses
