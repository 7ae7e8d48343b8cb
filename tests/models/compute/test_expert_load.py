"""The logged balance of load is that of the model's own routing."""

import pytest
import torch

from async_rlhf.models.compute.routers import routed_layers
from async_rlhf.models.roles.actor import Actor
from testkit.training import train_step
from tests.models import matrix
from tests.models.support import CPU, make_config, make_experiences, make_trajectories, token_ids


def own_load(path, first):
    """Each sample goes through the plain model alone."""
    model, counts = matrix.own_model(path), {}

    def count(name, _, args, output):
        scores = output[0] if len(output) == 2 else None  # Llama 4's
        chosen = output[2].flatten() if scores is None else scores.nonzero()[:, 1]
        counts[name] = counts.get(name, 0) + chosen.bincount(minlength=4).double()

    for number, layer in enumerate(routed_layers(model), first):
        layer.router.register_forward_hook(lambda *given, name=f"actor_expert_load/{number}": count(name, *given))
    with torch.no_grad():
        for trajectory in make_trajectories():
            last = len(trajectory.last.prompt_ids) + trajectory.last.action_mask.nonzero()[0][-1]
            model(token_ids(trajectory)[:, :last])  # no token after the last action matters
    peaks = {name: float(each.max() / each.mean()) for name, each in counts.items()}
    return peaks | {"actor_expert_load": max(peaks.values())}


@pytest.mark.parametrize(
    ("kind", "first", "options"),
    [
        ("qwen3_moe", 0, {"actor.gradient_checkpointing_enable": True, "train.max_tokens_per_gpu": 20}),
        ("deepseek_v3", 1, {}),  # its first layer is dense
        pytest.param("llama4", 0, {}, marks=pytest.mark.slow),
    ],
)
def test_every_token_of_an_update_counts_once(tmp_path, kind, first, options):
    path = matrix.save(tmp_path, kind)
    actor, expected = Actor(make_config(path, options | {"actor.adam.lr": 1e-12}), CPU, 2), own_load(path, first)
    assert expected["actor_expert_load"] > 1
    train_step(actor, make_experiences()[:1])  # which must leave nothing behind, and nor may scoring
    actor.forward(make_trajectories()[:2])
    metrics = train_step(actor, make_experiences())
    assert {name: value for name, value in metrics.items() if "expert_load" in name} == pytest.approx(expected)


def test_a_dense_model_logs_none(model_of):
    metrics = train_step(Actor(make_config(model_of("llama")), CPU, 1), make_experiences())
    assert not [name for name in metrics if "expert" in name]
