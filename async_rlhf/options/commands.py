"""How the commands that train differ in their options: which they have, their defaults and their names."""

import re
from typing import Any, Literal, get_args

AlgorithmName = Literal["rl", "sft", "rm", "dpo", "kto"]
OFFLINE: tuple[str, ...] = get_args(AlgorithmName)[1:]  # they learn from a data set, and each is a command
OFFLINE_IN_WORDS = f"{', '.join(OFFLINE[:-1])} and {OFFLINE[-1]}"
WITH_REFERENCE = ("dpo", "kto")
PAIRED = ("rm", "dpo")


def _defaults(name: str, rate: float, max_len: int) -> dict[str, Any]:
    return {
        "actor.adam.lr": rate,
        "data.max_len": max_len,
        "logger.wandb.project": f"openrlhf_train_{name}",
    }


# The defaults in which OpenRLHF's commands differ from its PPO.
DEFAULTS: dict[str, dict[str, Any]] = {
    "rl": {},
    "sft": _defaults("sft", 5e-6, 2048) | {"train.max_epochs": 2, "data.input_template": "User: {}\nAssistant: "},
    "rm": _defaults("rm", 9e-6, 512),
    "dpo": _defaults("dpo", 1e-5, 512),
    "kto": _defaults("kto", 5e-6, 512),
}

# An adapter starts at zero and has few weights, so it needs about ten times the rate of a whole model.
LORA_RATES: dict[str, dict[str, Any]] = {
    "rl": {"actor.adam.lr": 1e-5, "critic.adam.lr": 9e-5},
    **{name: {"actor.adam.lr": 1e-4} for name in OFFLINE},
}

# What OpenRLHF's three commands call the options that they share with its PPO.
_OF_THE_ACTOR = """model.model_name_or_path model.aux_loss_coef model.gradient_checkpointing_enable
    model.gradient_checkpointing_reentrant optim adam.lr adam.betas adam.eps adam.weight_decay muon.lr muon.momentum
    muon.nesterov muon.no_nesterov muon.ns_steps lr_scheduler lr_warmup_ratio min_lr_ratio max_norm"""
SPELLINGS = {
    "data.dataset": "data.prompt_dataset",
    "data.dataset_probs": "data.prompt_probs",
    "data.dataset_split": "data.prompt_split",
    **{name: "actor." + name.removeprefix("model.") for name in _OF_THE_ACTOR.split()},
}

# The options that only some algorithms have, by the prefixes of their names. The longest prefix that matches counts.
_SCOPES: dict[tuple[str, ...], str] = {
    ("rl",): """reward. rollout. algo. critic. teacher. agent. vllm. environments eval.n_samples eval.temperature
        actor.policy_loss actor.loss_agg actor.eps_clip actor.dual_clip actor.entropy data.flush_timeout
        serve. live. data.response_template actor.no_routing_replay
        train.num_episodes train.agent train.async train.max_staleness train.partial train.no_streaming
        train.colocate_critic""",
    ("rl", *OFFLINE): "algo.name rollout.max_tokens_per_gpu",
    ("rl", "sft", "kto"): "data.input_key",
    ("rl", "kto"): "data.label_key",
    ("rl", *WITH_REFERENCE): "ref. train.colocate",
    ("rl", "sft", *WITH_REFERENCE): "train.enable_ema train.ema_beta",
    ("sft", "kto"): "data.output_key",
    ("sft",): "data.multiturn model.pretrain",
    PAIRED: "data.prompt_key data.chosen_key data.rejected_key",
    ("rm",): "model.loss_type model.margin model.compute_fp32",
    WITH_REFERENCE: "model.beta",
    ("dpo",): "model.",
    ("kto",): "model.desirable model.undesirable",
}
_SCOPE_BY_START = {start: scope for scope, starts in _SCOPES.items() for start in starts.split()}


def scope_of(name: str) -> tuple[str, ...]:
    """The algorithms that have this option."""
    start = max(filter(name.startswith, _SCOPE_BY_START), key=len, default="")
    return _SCOPE_BY_START.get(start, ("rl", *OFFLINE))


def command_of(algorithm: str) -> str:
    return "train" if algorithm == "rl" else algorithm


def spelt_for(algorithm: str, name: str) -> str:
    """An option's name as the users of that algorithm's command know it."""
    return name if algorithm == "rl" else next((own for own, ours in SPELLINGS.items() if ours == name), name)


def respelt(algorithm: str, message: str) -> str:
    """The message with each of its flags spelt for that algorithm's command."""
    return re.sub(r"(?<=--)\w[\w.]*\w", lambda flag: spelt_for(algorithm, flag[0]), message)
