"""Mixtures of experts whose routers often nearly tie, and a watch on the experts that a model really computes."""

import contextlib

import torch

from async_rlhf.models.compute.routers import routed_layers
from async_rlhf.routing import Routing
from testkit import architectures

GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
MANY = {
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4},
    "gpt_oss": {"num_local_experts": 16, "num_experts_per_tok": 4},
    "deepseek_v3": GROUPS | {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
}
# For Qwen3-MoE, with 0.3 billion parameters.
MID_SIZED = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "initializer_range": 0.03}
MID_SIZED |= {"num_hidden_layers": 8, "hidden_size": 768, "moe_intermediate_size": 128}


def save(folder, kind="qwen3_moe", **changes):
    """A model with 16 experts, whose weights are large enough for another expert to change the logits."""
    settings = {"hidden_size": 64, "num_hidden_layers": 3, "initializer_range": 0.1} | MANY[kind]
    return architectures.save(folder, kind, **settings | changes)


@contextlib.contextmanager
def watching(model):
    """Gives a list, which gets the experts that each forward has computed, as [tokens, layers, experts per token]."""
    layers, seen, forwards = routed_layers(model), [], []

    def note(_, args):
        seen.append(args[1])
        if len(seen) == len(layers):
            forwards.append(torch.stack(seen, 1).cpu().numpy())
            seen.clear()

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.experts.register_forward_pre_hook(note))
        yield forwards


def own_routing(model, tokens):
    """The experts that a model takes for these tokens by itself."""
    with watching(model) as forwards, torch.no_grad():
        model(torch.tensor([list(tokens)], device=model.device).long(), use_cache=False)
    return forwards[0]


def reported(sequence):
    return Routing(sequence.arrays, sequence.reads).whole()
