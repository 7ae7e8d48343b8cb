"""Trained actors to export, and the scores of what they write."""

from async_rlhf.models.roles.actor import Actor
from testkit.training import train_step
from tests.models.support import (
    CPU,
    make_config,
    make_experiences,
    make_trajectories,
    plain_log_probs,
)

LORA = {"ds.lora.rank": 4}


def trained_actor(path, options=()):
    actor = Actor(make_config(path, options), CPU, 2)
    train_step(actor, make_experiences())
    return actor


def scores_of(model):
    return [plain_log_probs(model, trajectory)[0].detach().numpy() for trajectory in make_trajectories()]
