"""How a live run, which learns from ratings of the replies that it serves, differs from plain RL."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from async_rlhf.errors import OptionsError
from async_rlhf.options.base import is_on
from async_rlhf.options.kind import Kind
from async_rlhf.options.losses import LIVE_LOSS, unless_chosen

FLUSH_SECONDS = 600.0  # how long a short batch of ratings waits, unless data.flush_timeout is given
MOST_BATCHES = 32  # how many batches of ratings one step may take under a backlog
GATE_STEPS = 10  # the steps between a gate's evaluations
JOURNAL, RATINGS = "journal.sqlite", "ratings.json"  # files in the run's folder
JOURNAL_SIDE_FILES = ("-journal", "-wal", "-shm")  # the suffixes of SQLite's own files beside the journal
JOURNAL_DRAFT = "-upgrade"  # the suffix of its copy in a newer format, until that is whole


class LiveKind(Kind):
    """A run that learns from ratings."""

    name = "live"
    switch = "live.enable"
    ends_with_its_rows = False
    logged_samples = 0  # users' text is private
    holds_users_text = True
    replays_routing = False  # the journal would grow a hundredfold, to hold the choices of weights that are long gone
    counted_engines = "serve"  # its rollout engines fill the actor's devices
    reserved_names = (RATINGS,)
    own_inputs = (JOURNAL,)
    splits_steps = True  # under a backlog
    off_policy = True  # a rating may wait for some steps, whatever the bound
    lookahead = 0  # only the served replies are stale
    engines_run_ahead = False
    explores = False  # users choose the prompts and the temperature, and the gate looks for a collapse

    @staticmethod
    def defaults(given: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "algo.advantage.estimator": "running",
            "algo.kl.use_loss": True,
            # k3 grows exponentially on a token that the policy has left behind since it was sampled.
            "algo.kl.estimator": "k2" if is_on(given.get("algo.kl.use_loss", True)) else "k1",
            **unless_chosen(LIVE_LOSS, given),
            "actor.dual_clip": 3.0,  # or a stale thumbs-down could outweigh its batch
            "actor.lr_scheduler": "constant",
            "critic.lr_scheduler": "constant",
            "rollout.batch_size": 32,
            "train.num_episodes": 1_000_000,
            "ckpt.save_steps": 10,
            "ckpt.load_enable": not is_on(given.get("ckpt.overwrite")),  # a redeploy is the same command
        }

    @property
    def samples_per_step(self) -> int:
        return self.rows_per_step + (self.options.live.prompts_per_step or 0) * self.samples_per_row

    @property
    def staleness(self) -> int:
        bound = self.options.train.max_staleness
        return sys.maxsize if bound is None else bound  # ratings may come days later

    @property
    def engine_roles(self) -> tuple[str, ...]:
        samples_itself = self.options.eval.interval > 0 or self.options.live.prompts_per_step is not None
        return ("rollout", "serve") if samples_itself else ("serve",)

    def engines_beside_actor(self, colocated: bool) -> tuple[str, ...]:
        return ("rollout", "serve") if self.options.train.colocate_all else ("rollout",)

    def conflicts(self) -> Iterator[str]:
        options = self.options
        if options.ckpt.disable_ds:
            yield "A live run keeps its position in the journal in its checkpoints. Leave out --ckpt.disable_ds."
        if options.eval.interval > self.staleness + 1:
            yield (
                f"With --train.max_staleness {self.staleness} the served replies would be too stale to train on before "
                f"--eval.steps {options.eval.steps} lets the next version through. Raise the first or lower the second."
            )

    def lack_of_groups(self, estimator: str) -> str:
        return (
            f"--algo.advantage.estimator {estimator} compares the responses to a prompt, and a served prompt has one, "
            "so every advantage would be 0. Leave the option out, for a running baseline."
        )

    def unused(self) -> Iterator[tuple[tuple[str, ...], str]]:
        if self.options.live.unrated_reward is None:
            yield ("live.unrated_after",), "There is no --live.unrated_reward."
        if not self.options.eval.interval:
            yield ("live.gate_patience",), "There is no evaluation, and so no gate."
        yield ("train.allow_collapse",), "A collapse never ends a live run."
        yield ("train.async_enable", "train.partial_rollout"), "A live run's own rollouts never run ahead."

    def check_without_server(self) -> None:
        raise OptionsError("--live.enable learns from the replies that it serves. Start it with async-rlhf serve.")
