"""Batches to train on, and the plain computation that every shortcut is held against."""

from dataclasses import replace

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from async_rlhf.config import Config
from async_rlhf.models.compute.packing import ModelInput
from async_rlhf.models.device import Device
from async_rlhf.models.parallel.ranks import whole
from async_rlhf.types import Experience
from testkit import tiny

HALF = Device(torch.device("cpu"), torch.bfloat16)

CPU = Device(torch.device("cpu"), torch.float32)
GRPO = {
    "algo.advantage.estimator": "group_norm",
    "rollout.n_samples_per_prompt": 4,
    "algo.kl.use_loss": True,
    "algo.kl.estimator": "k3",
}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
OTHER_KINDS = {
    "cohere": {**SIZES, "logit_scale": 3.0},
    "granite": {**SIZES, "logits_scaling": 0.25, "attention_multiplier": 2.0},
    "phi": SIZES,  # its head has a bias
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi, and no attention interface
    "lfm2": {**SIZES, "num_key_value_heads": 2, "full_attn_idxs": [1]},  # convolutions between its attention layers
    "gpt_oss": {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 4},  # attention sinks
    "bert": {**SIZES, "is_decoder": True},  # its head has layers of its own
}


def save_other(folder, kind):
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(
        kind, vocab_size=64, pad_token_id=tiny.PAD, bos_token_id=tiny.BOS, eos_token_id=tiny.EOS, **OTHER_KINDS[kind]
    )
    model = AutoModelForCausalLM.from_config(settings)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def make_config(path, options=()):
    # A large epsilon keeps AdamW from turning the rounding noise of a zero gradient into a full step.
    trained = {"adam": {"lr": 1e-2, "eps": 1e-3}, "lr_scheduler": "constant", "lr_warmup_ratio": 0}
    config = Config(actor={"model_name_or_path": path, **trained}, critic=trained, data={"max_len": 64})
    return config.updated(dict(options))


def make_trajectories():
    """Two groups, interleaved, and two lone samples; with tool output, a one-token reply and pad and end tokens."""
    rng = np.random.default_rng(0)
    first, second = [1, 9, 2, 11, 0, 13, 14, 15], [1, 20]

    def tokens(count):
        return rng.integers(4, 64, count).tolist()

    return [
        tiny.trajectory(first, [*tokens(8), 2]),
        tiny.trajectory(second, tokens(3)),
        tiny.trajectory(first, [2]),
        tiny.trajectory(tokens(9), tokens(5)),
        tiny.trajectory(first, tokens(7), mask=[1, 1, 0, 0, 1, 1, 0]),
        tiny.trajectory(second, tokens(10)),
        tiny.trajectory([7], [8]),
    ]


def random_tree(rng, count):
    """Shuffled rows that fork off each other anywhere. Some are equal, and some are the start of another."""
    sequences = [rng.integers(4, 64, 40)]
    while len(sequences) < count:
        parent = sequences[rng.integers(len(sequences))]
        fork = rng.choice([0, len(parent), *rng.integers(len(parent) // 2, len(parent) + 1, 4), 2])
        sequences.append(np.append(parent[:fork], rng.integers(4, 7, rng.choice([not fork, 1, 3, 12])))[:60])
    rows = []
    for index in rng.permutation(count):
        tokens = sequences[index].astype(np.int32)
        border, reads = rng.integers(len(tokens)) + 1, np.unique(rng.integers(len(tokens), size=4))
        rows.append(ModelInput(tokens[:border], tokens[border:], reads, rng.integers(64, size=len(reads))))
    return rows


def branching_rows(turns, prompt, turn, seed=0):
    """An episode whose history drops each turn's thought: a trunk with a short branch per turn."""
    rng = np.random.default_rng(seed)
    trunk = np.append(np.zeros(prompt), rng.integers(1, 2**16, turns * turn))
    thoughts = rng.integers(1, 2**16, (turns, turn))
    return [ModelInput.of_last_token(trunk[: prompt + number * turn], thoughts[number]) for number in range(turns)]


def make_experiences(trajectories=None):
    rng = np.random.default_rng(1)

    def noise(trajectory, mean=0.0, scale=1.0):
        return rng.normal(mean, scale, len(trajectory.log_probs)).astype(np.float32)

    return [
        Experience(t, noise(t), noise(t), noise(t, 0, 0.5), noise(t, -4.15, 0.2), noise(t, -4.15, 0.2))
        for t in trajectories or make_trajectories()
    ]


def without_advantage(experience):
    return replace(experience, advantages=np.zeros_like(experience.advantages))


def plain_model(path):
    return AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def token_ids(trajectory):
    return torch.tensor([[*trajectory.last.prompt_ids, *trajectory.last.response_ids]], dtype=torch.long)


def before_actions(states, trajectory):
    return states[0, len(trajectory.last.prompt_ids) - 1 : -1][torch.tensor(trajectory.last.action_mask)]


def plain_log_probs(model, trajectory, temperature=1.0):
    """One whole sample through the model's own forward: the actions' log-probs and entropies."""
    logits = before_actions(model(token_ids(trajectory), use_cache=False).logits, trajectory)
    policy = torch.distributions.Categorical(logits=logits / temperature)
    return policy.log_prob(
        torch.tensor(trajectory.last.response_ids[trajectory.last.action_mask]).long()
    ), policy.entropy()


def plain_actor_loss(model, experiences, *, temperature=1.0, kl_coef=0.0, entropy_coef=0.0):
    total = 0
    for experience in experiences:
        log_probs, entropy = plain_log_probs(model, experience.trajectory, temperature)
        ratio = (log_probs - torch.tensor(experience.old_log_probs)).exp()
        advantages, gap = torch.tensor(experience.advantages), torch.tensor(experience.ref_log_probs) - log_probs
        surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        total = total + (-surrogate + kl_coef * (gap.exp() - 1 - gap) - entropy_coef * entropy).sum()
    return total / sum(len(experience.advantages) for experience in experiences)


def first_gradients(role):
    """The clipped gradient of a role's only update so far, read back from AdamW's first moment."""
    state = role.state_dict()["optimizer"]["state"]
    return {name: whole(moments["exp_avg"]).cpu() / (1 - 0.9) for name, moments in state.items()}


def trained_weights(role):
    return {name: whole(tensor).cpu().clone() for name, tensor in role.state_dict()["model"].items()}


def assert_close(actual, expected, atol=1e-5, rtol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, check_dtype=False)


def save_value_model(folder, kind="llama", *, head="value_head", tokenizer=None, **settings):
    """A reward model in OpenRLHF's format. Returns its folder, and its output at every token of some ids."""
    torch.manual_seed(3)
    backbone = transformers.AutoModel.from_config(tiny.make_config(kind, **settings)).eval()
    weight = torch.randn(1, 64)
    tensors = {f"{backbone.base_model_prefix}.{name}": tensor for name, tensor in backbone.state_dict().items()}
    backbone.config.update({"architectures": ["RewardModel"], "value_head_prefix": head, "mean": 0.5, "std": 2.0})
    backbone.config.save_pretrained(folder)
    save_file({**tensors, f"{head}.weight": weight}, folder / "model.safetensors")
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return str(folder), lambda ids: (backbone(torch.tensor([ids]).long()).last_hidden_state[0] @ weight[0]).detach()


def save_encoder(folder, kind="bert", labels=("bad", "good"), **settings):
    """A bidirectional classifier. Its tokenizer has other ids than the policy's, and starts a text with <s>."""
    torch.manual_seed(4)
    options = {**SIZES, "vocab_size": 64, "pad_token_id": tiny.PAD, "initializer_range": 0.3, **settings}
    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(labels)), **options)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.make_tokenizer(add_bos=True, reverse=True).save_pretrained(folder)
    return str(folder)
