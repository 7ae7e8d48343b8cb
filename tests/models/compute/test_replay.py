"""Routing replay in the actor: each token takes the given experts, with the trained router's weights and gradient."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from async_rlhf.errors import WorkerError
from async_rlhf.models.compute.choices import RouterKind, choosing, tap_routers, try_routers
from async_rlhf.models.compute.packing import ModelInput, prefix_tree
from async_rlhf.models.compute.routers import routed_layers
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.routing import routing_arrays
from testkit import architectures, routing, tiny
from testkit.training import train_step
from tests.models.parallel.support import assert_same_as_one_rank
from tests.models.support import (
    CPU,
    SIZES,
    assert_close,
    first_gradients,
    make_config,
    make_experiences,
    make_trajectories,
    plain_actor_loss,
    plain_model,
)

OPTIONS = {"actor.max_norm": 0, "algo.kl.init_coef": 0}
RECOMPUTE = {"actor.gradient_checkpointing_enable": True}
SHAPES = {"qwen3_moe": (3, 4), "gpt_oss": (3, 4), "deepseek_v3": (2, 3)}  # routed layers, and experts per token


def shares(values):
    return values / values.sum(-1, keepdim=True)


# The gates' weights, from the router's logits for the given experts.
GATES = {
    "qwen3_moe": lambda logits, given: logits.softmax(-1).gather(1, given),
    "gpt_oss": lambda logits, given: logits.gather(1, given).softmax(-1),
    "deepseek_v3": lambda logits, given: 2.5 * shares(logits.gather(1, given).sigmoid()),
}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return functools.cache(lambda kind="qwen3_moe": routing.save(tmp_path_factory.mktemp(kind), kind))


def with_routing(trajectory, experts):
    return tiny.changed(trajectory, arrays=trajectory.last.arrays | routing_arrays(experts, trajectory.last.reads))


def routed_trajectories(kind="qwen3_moe"):
    """Random experts. Samples agree on their prompts, except that the third leaves the first's at its fifth token."""
    rng, (layers, chosen) = np.random.default_rng(0), SHAPES[kind]
    trajectories = make_trajectories()
    table = rng.random((len(trajectories), 20, layers, 16)).argsort()[..., :chosen].astype(np.int8)
    table[4, :8], table[2, :4], table[5, :2] = table[0, :8], table[0, :4], table[1, :2]
    return [with_routing(each, own) for each, own in zip(trajectories, table, strict=True)]


def plain_gradients(path, kind, experiences):
    """Each sample alone through the plain model, whose routers' outputs are replaced by `GATES`."""
    model, actions = plain_model(path), sum(len(each.advantages) for each in experiences)
    rerouted, given = [], []

    def force(number, _, __, output):
        experts = output[2].clone()
        experts[: len(given[-1])] = torch.tensor(given[-1][:, number])
        rerouted[-1] |= (experts.sort().values != output[2].sort().values).any(1)[: len(given[-1])].numpy()
        return output[0], GATES[kind](output[0], experts), experts

    for number, layer in enumerate(routed_layers(model)):
        layer.router.register_forward_hook(functools.partial(force, number))
    for each in experiences:
        given.append(routing.reported(each.trajectory.last))
        rerouted.append(np.zeros(len(given[-1]), bool))
        (plain_actor_loss(model, [each]) * len(each.advantages) / actions).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}, np.concatenate(rerouted).mean()


@pytest.mark.parametrize(
    ("kind", "options"),
    [("qwen3_moe", RECOMPUTE), ("gpt_oss", {"train.max_tokens_per_gpu": 12}), ("deepseek_v3", {})],
    ids=list(SHAPES),
)
def test_the_gradient_is_that_of_each_sample_alone_under_its_own_experts(moe, kind, options):
    experiences, path = make_experiences(routed_trajectories(kind)), moe(kind)
    own = routing.own_routing(plain_model(path), experiences[5].trajectory.last.content)
    experiences[5] = replace(experiences[5], trajectory=with_routing(experiences[5].trajectory, own.astype(np.int8)))
    actor = Actor(make_config(path, OPTIONS | options), CPU, 1)
    metrics = train_step(actor, experiences)
    expected, rerouted = plain_gradients(path, kind, experiences)
    assert_close(first_gradients(actor), expected, atol=2e-5)
    assert all(grad.norm() > 1e-3 for name, grad in expected.items() if name.endswith(("gate.weight", "router.weight")))
    assert metrics["rerouted_tokens"] == pytest.approx(rerouted) and 0.5 < rerouted < 0.9


def test_a_prefix_is_shared_as_far_as_its_experts_agree():
    sequences = [routed_trajectories()[index].last for index in (0, 4, 2)]
    plain, routed = (prefix_tree([ModelInput.of_actions(s, routed=on) for s in sequences]) for on in (False, True))
    assert (sorted(plain.shared), sorted(routed.shared)) == ([0, 8, 9], [0, 4, 8])


def test_the_actors_own_start_replays_as_its_reference_and_another_model_does_not(moe, tmp_path):
    config, samples = make_config(moe(), {"ds.lora.rank": 2}), routed_trajectories()
    actor = Actor(config, CPU, 1)
    replayed, own = actor.forward(samples), actor.forward(make_trajectories())
    assert np.abs(np.concatenate(replayed) - np.concatenate(own)).mean() > 0.01
    train_step(actor, make_experiences(samples))
    for reference in (Reference(config, CPU), AdapterOffReference(actor)):
        assert_close(reference.forward(samples), replayed)
    assert_close(
        Reference(config.updated({"ref.model_name_or_path": routing.save(tmp_path)}), CPU).forward(samples), own
    )
    assert_close(Actor(config.updated({"actor.no_routing_replay": True}), CPU, 1).forward(samples), own)


def test_vllms_dense_layers_are_skipped_and_a_layer_that_it_missed_is_refused(moe):
    actor, [sample, *_] = Actor(make_config(moe("deepseek_v3")), CPU, 1), routed_trajectories("deepseek_v3")
    padded = np.pad(routing.reported(sample.last), [(0, 0), (1, 0), (0, 0)])
    assert_close(actor.forward([with_routing(sample, padded)]), actor.forward([sample]), atol=0, rtol=0)
    with pytest.raises(WorkerError, match=r"do not fit the model.*no_routing_replay"):
        actor.forward([with_routing(sample, padded[:, ::-1])])


def build(kind):
    masked = routing.MANY["deepseek_v3"] | {"topk_method": "group_limited_greedy", "moe_intermediate_size": 16}
    others = {"mixtral": {"num_local_experts": 4}, "deepseek_v2": masked}
    settings = architectures.ARCHITECTURES.get(kind) or SIZES | {"vocab_size": 64, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **settings | others.get(kind, {})).get_text_config()
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(
    "kind", ["mixtral", "deepseek_v2", "llama4", "qwen2_moe", "qwen3_next", "qwen3_5_moe", "gemma4", "glm4_moe"]
)
@torch.no_grad()
def test_each_kind_of_router_passes_its_trial_and_follows(kind):
    model, chosen = build(kind), {}

    def forward(chooser=None):
        with choosing(chooser):
            return model(torch.arange(4, 12)[None], use_cache=False).last_hidden_state

    expected = forward()
    found = try_routers(model, forward, 8)
    assert isinstance(found, RouterKind), found
    tap_routers(model, found)
    assert_close(forward(chosen.__setitem__), expected, atol=0, rtol=0)
    assert_close(forward(lambda layer, _: chosen[layer].flip(1)), expected)
    assert not torch.allclose(forward(lambda _, own: (own + 1) % found.experts), expected, atol=1e-6)


def test_a_model_that_cannot_replay_says_so_once_and_routes_by_itself(tmp_path, caplog):
    settings = transformers.AutoConfig.for_model("phimoe", **SIZES, vocab_size=64, num_key_value_heads=2)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    actor, samples = Actor(config := make_config(str(tmp_path)), CPU, 1), routed_trajectories()
    assert_close(actor.forward(samples), Reference(config, CPU).forward(make_trajectories()))
    assert caplog.text.count("without routing replay: its router does not choose the experts by their top") == 1


@pytest.mark.slow
def test_compiled_blocks_replay_and_are_not_compiled_for_each_layer_or_pack(moe, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **kwargs: compile(f, backend="eager", **kwargs))
    torch.compiler.reset()
    counters.clear()
    experiences, options = make_experiences(routed_trajectories()), OPTIONS | RECOMPUTE | {"train.compile": True}
    actor = Actor(make_config(moe(), options | {"ds.experts_implementation": "batched_mm"}), CPU, 2)
    train_step(actor, experiences)
    assert_close(first_gradients(actor), plain_gradients(moe(), "qwen3_moe", experiences)[0], atol=2e-5)
    graphs = counters["stats"]["unique_graphs"]
    train_step(actor, experiences[:4])
    assert 0 < graphs == counters["stats"]["unique_graphs"] <= 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "layout"),
    [
        (RECOMPUTE, {"ds.ring_attn_size": 2}),
        ({"ds.lora.rank": 2, "train.max_tokens_per_gpu": 12}, {"ds.expert_parallel_size": 2}),
    ],
    ids=["sequence", "experts"],
)
def test_two_ranks_replay_as_one_does(two_ranks, moe, options, layout):
    experiences, layout = make_experiences(routed_trajectories()), layout | {"actor.num_gpus_per_node": 2}
    assert_same_as_one_rank(two_ranks, Actor, moe(), options, layout, experiences)
