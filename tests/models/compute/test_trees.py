"""A prefix tree gives the outputs and gradients of each of its rows alone."""

import numpy as np
import pytest
import torch

from async_rlhf.models.compute import attention, shortcuts
from async_rlhf.models.compute.attention_kernels import Scoring
from async_rlhf.models.compute.attention_trial import attend_by_definition
from async_rlhf.models.compute.pack import MAX_EXPANSION, Pack
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.compute.stacks import stacks_of
from async_rlhf.models.roles.actor import Actor
from tests.models import matrix
from tests.models.flash import stand_in
from tests.models.support import CPU, assert_close, branching_rows, make_config, plain_model, random_tree

UNUSUAL = ("gpt_oss", "deepseek_v3", "llama4", "qwen3_5")  # sinks, latent attention, chunks and recurrent layers


@pytest.fixture(params=["attend_by_segment", "attend_at_once"])
def attend(request, monkeypatch):
    """One of the two ways, which is then the only one that a model can take."""
    if request.param == "attend_at_once":
        stand_in(monkeypatch)
        monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
        monkeypatch.setattr(attention, "attend_by_segment", None)
    return getattr(attention, request.param)


def random_states(pack):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(1, heads, pack.tokens.numel(), 8, generator=random, requires_grad=True) for heads in (4, 2, 2)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "scoring",
    [
        *(Scoring(0.4, window) for window in (None, 1, 7, 45)),
        *(Scoring(0.4, chunk=chunk) for chunk in (1, 8)),
        Scoring(0.4, 7, sinks=torch.linspace(-1, 3, 4)),
    ],
)
def test_attention_over_a_random_tree_equals_its_definition(attend, scoring, seed):
    pack = Pack(random_tree(np.random.default_rng(seed), 2 + 12 * seed), CPU.torch)
    states = random_states(pack)

    def results(function):
        output = function(*states, pack, scoring)
        return output, torch.autograd.grad(output.sin().sum(), states)

    assert_close(results(attend), results(attend_by_definition), atol=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("seed", "kind"), [*enumerate(["gpt2", "qwen", "moe", "gemma2", *UNUSUAL])])
def test_a_model_on_a_random_tree_equals_each_row_alone(tiny_model, attend, seed, kind, recompute, tmp_path):
    capless = {"attn_logit_softcapping": None} if kind == "gemma2" and not attention.attend_by_segment else {}
    path = matrix.save(tmp_path, kind) if kind in UNUSUAL else tiny_model(kind, initializer_range=0.06, **capless)
    network = Actor(make_config(path, {"actor.gradient_checkpointing_enable": recompute}), CPU, 1).network
    rows, model = random_tree(np.random.default_rng(seed), 15), plain_model(path)
    trunk = max(rows, key=len).tokens
    rows += [ModelInput.of_last_token(trunk[:-cut], [3]) for cut in range(1, 25)]  # so many branches need several parts
    assert network.packs and len(Pack(rows, CPU.torch).layout(None)) > 1

    logits = [model(torch.tensor(row.tokens)[None].long(), use_cache=False).logits[0, row.reads] for row in rows]
    targets = torch.tensor(np.concatenate([row.targets for row in rows]))
    expected = torch.cat(logits).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    expected.sin().mean().backward()
    with network.computing():
        actual = network.compute(rows).values
        actual.sin().mean().backward()
    assert_close(actual, expected)
    gradients = ({name: p.grad for name, p in each.named_parameters()} for each in (network.model, model))
    assert_close(*gradients, atol=1e-4 if kind in UNUSUAL else 1e-5)


def test_a_deep_episode_keeps_no_copies_of_its_trunk_for_the_backward_pass(attend):
    pack = Pack(branching_rows(turns=40, prompt=100, turn=2), CPU.torch)
    assert sum(map(len, pack.indices)) > 5 * MAX_EXPANSION * pack.tokens.numel()
    states, kept = random_states(pack), set()

    def keep(tensor):
        kept.add(tensor.untyped_storage().data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        attend(*states, pack, Scoring(0.4))
    assert kept - {0} == {state.data_ptr() for state in states}


def test_the_last_probe_row_is_a_branch_of_a_branch(model_of):
    pack = Pack(shortcuts.probe_rows(plain_model(model_of("llama"))), CPU.torch)
    assert pack.indices[-1].tolist() == [5, 6, 7, 8, 13, 14, 17, 18]


@pytest.mark.parametrize(("lengths", "calls"), [(range(20, 26), 2), ([24, 2, 2, 24, 25, 25], 3), ([300] * 3, 3)])
def test_short_branches_of_similar_lengths_share_a_call(lengths, calls):
    """The first branch brings the prompt, which makes it longer than the others."""
    rows = [ModelInput.of_last_token([1] * 30, [4 + number] * length) for number, length in enumerate(lengths)]
    [segments] = Pack(rows[::-1], CPU.torch).layout(None)
    assert len(stacks_of(segments, None, apart=False).masks) == calls
