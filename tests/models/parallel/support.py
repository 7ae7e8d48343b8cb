"""The check that a group of ranks gives one rank's results."""

import torch

from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.models.roles.reward import RewardModel
from testkit.training import train_step
from tests.models.support import (
    CPU,
    assert_close,
    first_gradients,
    make_config,
    make_experiences,
    make_trajectories,
    trained_weights,
)

SPLIT = {"ds.tensor_parallel_size": 2, "actor.num_gpus_per_node": 2}
LORA = {"ds.lora.rank": 3}


def score_on_last_rank(role, ranks):
    """The others have no sample."""
    return role.forward(make_trajectories() if ranks.data_rank == ranks.grid.data - 1 else [])


def train_and_report(kind, config, experiences, device=CPU):
    role = kind(config, device, 2)
    arguments = (0.1,) if kind is Actor else ()
    report = {"metrics": train_step(role, experiences, *arguments)}
    if config.actor.optim == "adam":
        report["gradients"] = first_gradients(role)
    role.vacate()
    role.restore()
    report["scores"] = score_on_last_rank(role, role.network.ranks)
    train_step(role, experiences, *arguments)
    report["weights"] = trained_weights(role)
    if kind is Actor:
        report["sent"] = {name: w.clone() for name, w in role.weights(torch.float32, checkpoint_names=True)}
    return report


def assert_same_as_one_rank(run, kind, path, options, sharded=(), experiences=None):
    config, experiences = make_config(path, {"actor.adam.lr": 1e-3, **options}), experiences or make_experiences()
    expected = train_and_report(kind, config, experiences)
    reports = run(train_and_report, kind, config.updated(dict(sharded)), experiences)
    assert_close(reports[-1], expected, atol=5e-5)
    assert all(report["metrics"] == reports[0]["metrics"] for report in reports)


def score_frozen(config):
    ranks, actor = Ranks(CPU, config), Actor(config.updated(LORA), CPU, 1)
    roles = Reference(config, CPU), RewardModel(config, CPU), AdapterOffReference(actor)
    train_step(actor, make_experiences())
    for role in (*roles[:2], actor):
        role.vacate()
    return [score_on_last_rank(role, ranks) for role in roles]
