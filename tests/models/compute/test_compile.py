"""--train.compile gives the eager numbers, from graphs that serve every pack."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from async_rlhf import OptionsError
from async_rlhf.models.compute import blocks
from async_rlhf.models.roles.actor import Actor
from testkit import tiny
from testkit.training import train_step
from tests.models.support import CPU, assert_close, first_gradients, make_config, make_experiences

pytestmark = pytest.mark.slow
COMPILE = {"train.compile": True}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def packs_of_other_shapes():
    rng = np.random.default_rng(0)
    for count, prompt, response in ((2, 5, 3), (5, 9, 14), (3, 30, 21), (1, 2, 2)):
        start = rng.integers(4, 64, prompt)
        yield make_experiences([tiny.trajectory(start, rng.integers(4, 64, response)) for _ in range(count)])


@pytest.mark.parametrize(
    ("kind", "options", "backend"),
    [
        ("qwen", {"actor.gradient_checkpointing_enable": True}, None),
        # Without generating code, which takes most of the time and has no say in what is recompiled.
        ("gpt2", {"ds.lora.rank": 2}, "eager"),
    ],
)
def test_compiled_blocks_train_alike_and_are_not_compiled_again(tiny_model, monkeypatch, kind, options, backend):
    if backend:
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, options, **kwargs: compile(f, backend=backend, **kwargs))
    config = make_config(tiny_model(kind, num_hidden_layers=5), options)
    eager, compiled = Actor(config, CPU, 10), Actor(config.updated(COMPILE), CPU, 10)
    assert compiled.network.packs
    assert train_step(compiled, make_experiences()) == pytest.approx(train_step(eager, make_experiences()), abs=1e-4)
    assert_close(first_gradients(compiled), first_gradients(eager))

    graphs = counters["stats"]["unique_graphs"]
    assert 0 < graphs <= 12  # a few pieces of a block, with gradients and without, and not those of each layer
    for experiences in packs_of_other_shapes():
        compiled.forward([experience.trajectory for experience in experiences])
        train_step(compiled, experiences)
    assert counters["stats"]["unique_graphs"] == graphs


def test_a_machine_that_cannot_compile_is_told_at_load(model_of, monkeypatch):
    def no_compiler(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(blocks, "_compile", lambda forward: torch.compile(forward, backend=no_compiler))
    with pytest.raises(OptionsError, match=r"(?s)cannot compile.*leave out --train.compile"):
        Actor(make_config(model_of("llama"), COMPILE), CPU, 1)
