"""Turns the user's options into those of a tiny run with the same layout."""

import importlib.util
from pathlib import Path
from typing import Any

from async_rlhf.config import Config
from async_rlhf.doctor.checks import Case
from async_rlhf.options.tree import OPTIONS

SIZES = ("num_nodes", "num_gpus_per_node", "num_engines", "tensor_parallel_size", "expert_parallel_size")
SHARING = ("train.colocate_", "train.async_enable", "train.partial_rollout_enable")
# The other options that choose a path through the code. The rest, such as a model or a folder, is never used.
PATHS = (
    *("cluster.address", "cluster.device", "cluster.cpu_dtype", "cluster.placement_timeout"),
    *("ds.zero_stage", "ds.param_dtype", "ds.adam_offload", "ds.enable_sleep", "ds.lora.rank", "ds.load_in_4bit"),
    *("vllm.gpu_memory_utilization", "vllm.enable_prefix_caching", "vllm.enforce_eager", "rollout.engine"),
    *("ref.offload", "reward.offload", "actor.gradient_checkpointing_enable", "actor.no_routing_replay"),
    *("train.full_determinism_enable", "train.compile"),
)
LEARNING_RATE = 1e-2  # so large that stale weights show
ADAM_EPS = 1e-3  # or Adam would blow the rounding errors of tiny gradients up to whole steps
LORA_RANK = 4
ENGINE_SHARE = 0.25  # of a GPU; vLLM fills it with millions of tiny cache blocks, which takes time


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def layout_options(config: Config) -> dict[str, Any]:
    return {name: value for name, value in _changed(config).items() if name.endswith(SIZES) or name.startswith(SHARING)}


def path_options(config: Config) -> dict[str, Any]:
    return {name: value for name, value in _changed(config).items() if name in PATHS}


def _changed(config: Config) -> dict[str, Any]:
    return {name: option.value(config) for name, option in OPTIONS.items() if option.is_changed(config)}


# After these fail, the other checks go on without what failed. Each is told to the user.
FALLBACKS = {
    "cluster": "The checks below run inline, on one device of this machine.",
    "driver": "The checks below run on CPUs.",
    "layout": "The checks below use the default layout.",
    "collectives": "The checks below use one device.",
    "vllm": "The checks below use the transformers engine.",
}


def keeps_layout(case: Case) -> bool:
    """Whether the checks follow a layout of the user's, instead of trying those that the devices allow."""
    given = case.is_run or layout_options(case.config)
    return bool(given) and not case.failed & {"cluster", "driver", "layout", "collectives"}


def tiny_config(case: Case, folder: Path) -> Config:
    """A run with the user's roles and devices, and with the models in `folder`."""
    user, failed = case.config, case.failed
    options = path_options(user) | (layout_options(user) if keeps_layout(case) else {})
    if "cluster" in failed:
        options |= {"cluster.address": "inline", "cluster.device": "cpu" if user.cluster.device == "cpu" else "auto"}
    if not is_installed("ray"):
        options |= {"cluster.address": "inline"}
    if "driver" in failed:
        options |= {"cluster.device": "cpu", "rollout.engine": "transformers"}
    if "collectives" in failed:
        options |= {"actor.num_gpus_per_node": 1, "actor.num_nodes": 1, "train.colocate_all": True}
    if "vllm" in failed or (user.rollout.engine == "auto" and not is_installed("vllm")):
        options |= {"rollout.engine": "transformers"}
        if width := options.pop("vllm.tensor_parallel_size", None):
            options["vllm.num_engines"] = user.vllm.num_engines and user.vllm.num_engines * width
    options.setdefault("vllm.gpu_memory_utilization", ENGINE_SHARE)
    if user.uses_lora:
        options["ds.lora.rank"] = LORA_RANK
    for role in ("ref", "teacher"):
        if getattr(user, role).model_name_or_path:
            options[f"{role}.model_name_or_path"] = str(folder / "policy")
    if user.has_reward_model:
        options["reward.model_name_or_path"] = str(folder / "reward")
    return Config(
        **options
        | {
            "actor.model_name_or_path": str(folder / "policy"),
            "actor.adam.lr": LEARNING_RATE,
            "actor.adam.eps": ADAM_EPS,
            "actor.lr_scheduler": "constant",
            "actor.max_norm": 0,
            "algo.advantage.estimator": "gae" if user.has_critic else "group_norm",
            "algo.kl.init_coef": 0.01 if user.has_reference else 0,
            "data.max_len": 128,
            "rollout.batch_size": 4,
            "rollout.n_samples_per_prompt": 4,
            "rollout.max_new_tokens": 12,
            "rollout.sync_bucket_mb": 1,  # less than the model, which so takes several
            "train.compile": False,  # it has a check of its own
            "cluster.max_restarts": 0,
            "ckpt.output_dir": str(folder / "run"),
            "ckpt.overwrite": True,
        }
    )
