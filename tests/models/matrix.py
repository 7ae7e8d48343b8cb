"""The checks that hold each role of a supported model to the model's own forward."""

import asyncio
import copy
import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local.engine import TransformersEngine
from async_rlhf.models.io.checks import check_models
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.models.roles.reward import RewardModel
from testkit import architectures, tiny
from testkit.training import train_step
from tests.models.support import (
    CPU,
    assert_close,
    before_actions,
    first_gradients,
    make_config,
    make_experiences,
    make_trajectories,
    plain_actor_loss,
    plain_log_probs,
    token_ids,
)

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 4}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# What the published models do only after thousands of tokens, brought within the length of a test's samples.
LONG_RANGE = {
    "llama": {"rope_parameters": _LLAMA3},
    "llama4": {"attention_chunk_size": 4, "floor_scale": 4, "no_rope_layers": [1, 0]},
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "gpt_oss": {"sliding_window": 4},
    "deepseek_v3": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
}
LORA = {"ds.lora.rank": 4}
TRAINING = {"actor.max_norm": 0, "actor.gradient_checkpointing_enable": True, "actor.adam.lr": 2e-3}


def save(folder, kind):
    changes, settings = copy.deepcopy(LONG_RANGE.get(kind, {})), architectures.ARCHITECTURES[kind]
    if "text_config" in settings:
        changes = {"text_config": copy.deepcopy(settings["text_config"]) | changes}
    architectures.save(folder, kind, **changes)
    if "vision_config" in settings:
        Path(folder, "preprocessor_config.json").write_text('{"do_resize": true}')
    return disturb(folder)


def disturb(folder):
    """New models have norms of one, and biases and routers of zero, which would hide a tensor that is mixed up."""
    tensors, generator = weights_of(folder), torch.Generator().manual_seed(0)
    for tensor in tensors.values():
        if tensor.is_floating_point():
            tensor.add_(0.04 * torch.randn(tensor.shape, generator=generator))
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


def weights_of(folder):
    return {name: t.clone() for file in Path(folder).glob("model*.safetensors") for name, t in load_file(file).items()}


def own_model(path):
    """As the class that its author saved it from, with no weight missing."""
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(path).architectures[0])
    model, report = architecture.from_pretrained(path, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


@torch.no_grad()
def own_scores(model, trajectories=None):
    return [plain_log_probs(model, trajectory)[0].numpy() for trajectory in trajectories or make_trajectories()]


def same(actual, expected):
    assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def check_actor(path, folder, lora):
    """The actor, its reference, both kinds of engine, and the export. Returns the trained actor."""
    config, own, trajectories = (
        make_config(path, TRAINING | (LORA if lora else {})),
        own_model(path),
        make_trajectories(),
    )
    check_models(config)
    actor, before = Actor(config, CPU, 1), own_scores(own)
    same(actor.forward(trajectories), before)

    with mock.patch("async_rlhf.models.roles.trained.peak_flops", return_value=1e15):  # only a GPU has a known peak
        assert train_step(actor, make_experiences())["mfu"] > 0
    after = actor.forward(trajectories)
    assert abs(after[0] - before[0]).max() > 2e-3
    same((AdapterOffReference(actor) if lora else Reference(config, CPU)).forward(trajectories), before)
    if not lora:
        plain_actor_loss(own, make_experiences()).backward()
        expected = [p.grad for p in own.parameters() if p.grad is not None and p.grad.any()]
        same([gradient for gradient in first_gradients(actor).values() if gradient.any()], expected)

    actor.export(folder)
    check_stands_in(folder, path)
    same(own_scores(own_model(folder)), after)
    if lora:
        same(Reference(make_config(f"{folder}/adapter"), CPU).forward(trajectories), after)
        base = type(actor.network.model).from_pretrained(path)
        same(own_scores(PeftModel.from_pretrained(base, f"{folder}/adapter")), after)
    asyncio.run(check_engines(actor, own_model(folder)))
    return actor


def check_stands_in(folder, path):
    def settings(of):
        return json.loads(Path(of, "config.json").read_text())

    assert settings(folder) == settings(path)
    assert {file.name for file in Path(folder).iterdir()} >= {file.name for file in Path(path).iterdir()}
    exported, original = weights_of(folder), weights_of(path)
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in original.items()}
    assert all(torch.equal(exported[name], original[name]) for name in original if "visual" in name or "vision" in name)


async def check_engines(actor, own):
    """One engine shares the actor's model. The other loads its own, and is sent the weights."""
    requests = [
        Request(np.int32(prompt), seeds, Sampling(length))
        for prompt, seeds, length in [([1, 9, 20, 7, 8, 30, 31], (0, 1), 7), ([1, 5], (2, 3), 3), ([7, 8, 9], (4,), 6)]
    ]
    for model in (actor.shared_model(), None):
        engine = TransformersEngine(actor.config.updated({"rollout.max_sequences": 4}), CPU, model)
        try:
            await engine.load(None if model else actor.weights(torch.float32, checkpoint_names=False), 1)
            answers = await asyncio.gather(*map(engine.generate, requests))
        finally:
            await engine.close()
        for request, completions in zip(requests, answers, strict=True):
            sampled = [tiny.trajectory(request.prompt_ids, completion.token_ids) for completion in completions]
            same([completion.log_probs for completion in completions], own_scores(own, sampled))


def check_critic(path, folder, lora):
    """A critic that starts from the policy, and its export as a critic and as a reward model."""
    config, trajectories = make_config(path, TRAINING | (LORA if lora else {})), make_trajectories()
    critic = Critic(config, CPU, 1)
    head = critic.network.model.score.weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))[
        0
    ].clone()

    own, hidden = own_model(path), []
    own.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0]))
    own_scores(own)
    before = [(before_actions(states, t) @ head).numpy() for states, t in zip(hidden, trajectories, strict=True)]
    same(critic.forward(trajectories), before)

    train_step(critic, make_experiences())
    after = critic.forward(trajectories)
    assert abs(after[0] - before[0]).max() > 2e-3
    critic.export(folder)
    for saved in [str(folder), *([f"{folder}/adapter"] if lora else [])]:
        config = make_config(path, {"critic.model_name_or_path": saved, "reward.model_name_or_path": saved})
        check_models(config)
        same(Critic(config, CPU, 1).forward(trajectories), after)
        # The value before the last action is the reward of the sample without that action.
        shortened = tiny.trajectory(trajectories[0].last.prompt_ids, trajectories[0].last.response_ids[:-1])
        same(RewardModel(config, CPU).forward([shortened])[0][0], float(after[0][-1]))


def has_classifier(kind):
    return transformers.CONFIG_MAPPING[kind] in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def check_classifier(path, folder):
    """transformers' sequence classifier for the architecture, as a reward model and as a critic."""
    torch.manual_seed(0)
    own = transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=1).eval()
    own.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    config, trajectories = make_config(path, {"reward.model_name_or_path": str(folder)}), make_trajectories()
    expected = [own(token_ids(trajectory), use_cache=False).logits.item() for trajectory in trajectories]
    same([reward for reward, _ in RewardModel(config, CPU).forward(trajectories)], expected)
    value = Critic(config, CPU, 1).forward(trajectories)[1][-1]
    same(float(value), own(token_ids(trajectories[1])[:, :-1], use_cache=False).logits.item())
