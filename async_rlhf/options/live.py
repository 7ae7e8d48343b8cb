"""The options of a live run, which learns from feedback on the replies that it serves."""

from collections.abc import Mapping
from typing import Any

from async_rlhf.options.base import Section, option

FLUSH_SECONDS = 600.0  # that a short batch of ratings waits, unless data.flush_timeout is given
MOST_BATCHES = 32  # of ratings in one step, under a backlog
GATE_STEPS = 10  # between a gate's evaluations


class LiveOptions(Section):
    """Learning from feedback on served replies."""

    enable: bool = option(False, "Record served replies, and train on the rated ones.")
    max_age_days: float = option(30.0, "Days after which a reply leaves the journal, and cannot be rated.", gt=0)
    max_gib: float = option(10.0, "Size of the journal in GiB. Past it the oldest replies go.", gt=0)
    unrated_reward: float | None = option(
        None, "The reward of a reply that nobody rates. Left out: it is not trained.", ge=-1e6, le=1e6
    )
    unrated_after: float = option(600.0, "Seconds after which a reply gets that reward.", gt=0)
    prompts_per_step: int | None = option(
        None, "Prompts of the run's own data in each step. Left out: as many samples as there are rated replies.", ge=1
    )
    kept_versions: int = option(3, "Served versions that stay on disk, besides the best and a pinned one.", ge=1)
    gate_patience: int = option(3, "Failed evaluations in a row after which training returns to the served one.", ge=1)


def live_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Where a live run has other defaults. `given` are the user's values, as plain as they were written."""
    if not is_on(given.get("live.enable")):
        return {}
    return {
        "algo.advantage.estimator": "running",
        "algo.kl.use_loss": True,
        # k3 grows exponentially on a token that the policy has left behind since it was sampled.
        "algo.kl.estimator": "k2" if is_on(given.get("algo.kl.use_loss", True)) else "k1",
        "actor.dual_clip": 3.0,  # or a stale thumbs-down could outweigh its batch
        "actor.lr_scheduler": "constant",
        "critic.lr_scheduler": "constant",
        "rollout.batch_size": 32,
        "train.num_episodes": 1_000_000,
        "ckpt.save_steps": 10,
        "ckpt.load_enable": not is_on(given.get("ckpt.overwrite")),  # a redeploy is the same command
    }


def is_on(switch: Any) -> bool:
    return str(switch).lower() in ("true", "1", "yes", "on", "t", "y")
