"""The plan that is printed before a run, and by `--dry-run`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from async_rlhf.algorithms import algorithm_of
from async_rlhf.algorithms.schedules import planned_steps, planned_updates, update_sizes
from async_rlhf.compat.flags import unused_options
from async_rlhf.config import Config
from async_rlhf.config.root import listed_environments
from async_rlhf.options.base import conceal
from async_rlhf.options.offline import respelt
from async_rlhf.options.tree import OPTIONS
from async_rlhf.placement.layout import Layout
from async_rlhf.placement.machine import Machine
from async_rlhf.placement.plan import checkpoints, live, offline
from async_rlhf.placement.plan.devices import device_lines, unchecked
from async_rlhf.placement.plan.fitting import fit_warnings
from async_rlhf.placement.plan.memory import MemoryModel
from async_rlhf.placement.plan.shapes import Shape, role_shapes
from async_rlhf.placement.plan.words import count, every, listing, paragraph, parameters, table

_ALGORITHMS = {
    "gae": "PPO",
    "group_norm": "GRPO",
    "dr_grpo": "Dr. GRPO",
    "rloo": "RLOO",
    "reinforce": "REINFORCE++",
    "reinforce_baseline": "REINFORCE++ with a baseline",
    "flash_reinforce": "FlashREINFORCE",
    "running": "REINFORCE with a running baseline",
    "custom": "your own advantage",
    "none": "no advantage from rewards",
}


def describe(config: Config, layout: Layout, machine: Machine, prompts: int | None) -> str:
    """The plan as text. `prompts` is the number in one epoch, if it is known. Blocking."""
    shapes = role_shapes(config)
    memory = MemoryModel(config, layout, shapes, machine.gpu_memory)
    sections = [
        ["Plan", *table([*_overview(config, shapes), ("checkpoints", checkpoints.summary(memory, machine))])],
        ["Batches", *map(paragraph, _batches(config, prompts))],
        list(device_lines(memory, machine)),
    ]
    if unused := unused_options(config, layout):
        sections.append(["Without effect in this run", *_by_reason(unused)])
    if warnings := _all_warnings(memory, machine, prompts):
        sections.append(["Warnings", *(paragraph(warning, "  ! ") for warning in warnings)])
    return respelt(config.algo.name, "\n\n".join("\n".join(section) for section in sections))


def cautions(config: Config, layout: Layout, machine: Machine, prompts: int | None) -> list[str]:
    """The parts of the plan that must be seen even by a caller who does not show it. Blocking."""
    memory = MemoryModel(config, layout, role_shapes(config), machine.gpu_memory)
    unused = [f"--{name} has no effect in this run. {why}" for name, why in unused_options(config, layout).items()]
    unknown = unchecked(memory, machine) if layout.gpu else ()
    return [*unused, *unknown, *_all_warnings(memory, machine, prompts)]


def lack_of_memory_to_save(config: Config, layout: Layout, machine: Machine) -> str | None:
    """Why the plan has said that the rolling checkpoint will be skipped, if that is for host memory. Blocking."""
    return checkpoints.lack_of_memory(MemoryModel(config, layout, role_shapes(config), machine.gpu_memory), machine)


def _all_warnings(memory: MemoryModel, machine: Machine, prompts: int | None) -> list[str]:
    return [*fit_warnings(memory, machine), *checkpoints.warnings(memory, machine), *_warnings(memory.config, prompts)]


def _overview(config: Config, shapes: Mapping[str, Shape | None]) -> Iterator[tuple[str, str]]:
    shape = shapes["actor"]
    size = f" ({parameters(shape.parameters)} parameters)" if shape else ""
    adapters = f", through LoRA of rank {config.ds.lora.rank}" if config.uses_lora else ""
    yield "model", f"{config.actor.model_name_or_path}{size}{adapters}"
    if images := config.data.max_images_per_prompt:
        tower = "frozen" if config.actor.freeze_visual_encoder else "trained"
        yield "images", f"up to {images:,} in a prompt, from the column {config.data.image_key}, with a {tower} tower"
    yield from offline.overview(config) if config.offline else _rl_overview(config)
    yield "output", config.ckpt.output_dir


def _rl_overview(config: Config) -> Iterator[tuple[str, str]]:
    estimator, kl = config.algo.advantage.estimator, config.algo.kl
    algorithm = f"{_ALGORITHMS.get(estimator, estimator)} ({estimator})"
    if config.actor.policy_loss_type == "gspo":
        algorithm += " with GSPO's loss"
    elif config.has_user_loss:
        algorithm += " with your own loss"
    if config.has_reference:
        algorithm += f", with KL {kl.estimator} x {kl.init_coef:g} {'as a loss' if kl.use_loss else 'in the reward'}"
    yield "algorithm", algorithm if config.has_reference else f"{algorithm}, without KL"
    for role, spec in algorithm_of(config).roles.items():
        if spec.output == "log_probs" and config.model_section(role) != "actor":
            yield role, getattr(config, role).model_name_or_path

    if config.data.prompt_dataset:
        yield "prompts", conceal(config.data.prompt_dataset)
    for name, weight, own, _ in listed_environments(config) if config.environments else ():
        rewards = f", rewarded by {listing(sources)}" if (sources := list(_reward_sources(own))) else ""
        yield "environment", f"{name} x {weight:g}: {conceal(own.data.prompt_dataset or 'evaluation only')}{rewards}"
    if not config.environments and (sources := list(_reward_sources(config))):
        weights = ", ".join(f"{name} x {weight:g}" for name, weight in config.reward.weights.items())
        yield "reward", listing(sources) + (f" ({weights})" if weights else "")
    if config.eval.interval > 0 or (config.eval.dataset and not config.never_evaluates):
        between = f", and {every(config.eval.interval)}," if config.eval.interval > 0 else ""
        data = f" on {conceal(config.eval.dataset)}" if config.eval.dataset else ""
        yield "evaluation", f"before and after training{between}{data}".rstrip(",")


def _reward_sources(config: Config) -> Iterator[str]:
    reward = config.reward
    if config.has_reward_model:
        label = f"the probability of {reward.class_label} from " if reward.class_label else ""
        yield f"{label}{reward.model_name_or_path}"
    if config.train.agent_func_path:
        yield f"the agent {config.train.agent_func_path}"
    if reward.weights or not config.train.agent_func_path:
        yield from map(conceal, reward.remotes)
    if reward.checker:
        yield f"the {reward.checker} checker"


def _batches(config: Config, prompts: int | None) -> Iterator[str]:
    rollout, train = config.rollout, config.train
    taken = min(config.rows_per_step, prompts or config.rows_per_step)
    if config.offline:
        yield f"A step is one update on {count(taken, _row(config))} of up to {config.data.max_len:,} tokens."
        if OPTIONS["data.max_len"].is_left_open(config):
            yield "That length is a guess: without --data.max_len, the run fits it to the data."
        yield _length(config, prompts)
        return
    if config.live.enable:
        yield from live.batches(config)
        return
    samples = taken * rollout.n_samples_per_prompt
    length = f"{config.data.max_len:,} tokens"
    if rollout.max_new_tokens and not train.agent_func_path:  # an agent's sample may have many turns
        length = f"{rollout.max_new_tokens:,} new tokens"
    yield (
        f"A step takes {count(taken, 'prompt')} and draws {count(rollout.n_samples_per_prompt, 'response')} to each: "
        f"{count(samples, 'sample')} of up to {length}."
    )

    sizes = Counter(update_sizes(samples, train.batch_size))
    updates = [f"{count(number, 'update')} of {count(size, 'sample')}" for size, number in sizes.items()]
    epochs = f", {train.max_epochs} times over" if train.max_epochs > 1 else ""
    yield f"It trains on them in {listing(updates)}{epochs}."
    yield _length(config, prompts)

    if config.algo.dynamic_filtering_enable:
        low, high = config.algo.dynamic_filtering_range
        yield (
            f"A prompt whose mean score is not between {low:g} and {high:g} is replaced by the next, "
            "so the prompts may run out in fewer steps."
        )
    if config.staleness:
        partial = ", and responses in flight continue under new weights" if train.partial_rollout_enable else ""
        yield f"Generation runs up to {count(config.staleness, 'step')} ahead of training{partial}."


def _row(config: Config) -> str:
    return "pair" if config.paired else "row" if config.offline else "prompt"


def _length(config: Config, prompts: int | None) -> str:
    steps, updates = planned_steps(config, prompts), planned_updates(config, prompts)
    epochs, batch, row = config.epochs, config.rows_per_step, _row(config)
    if steps is None or updates is None:
        return f"The number of {row}s is not known yet, so the run lasts until they run out."
    total = count(steps, "step") + ("" if config.offline else f" and {count(updates, 'update')}")
    if prompts is None:
        return f"--train.max_steps ends the run after {total}, if the {row}s last."

    full, rest = divmod(prompts, batch)
    per_epoch = full + bool(rest)
    epoch = f"An epoch of {count(prompts, row)} is {count(per_epoch, 'step')}"
    if full and rest:
        epoch += f", the last with {count(rest, row)}"
    if steps < per_epoch * epochs:
        return f"{epoch}. --train.max_steps ends the run after {total}."
    return f"{epoch}. The run is {count(epochs, 'epoch')}: {total}."


def _by_reason(unused: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(unused.values()):
        flags = ", ".join(f"--{name}" for name in unused if unused[name] == reason)
        yield paragraph(f"{flags}: {reason}", "  - ")


def _warnings(config: Config, prompts: int | None) -> Iterator[str]:
    kl, ckpt, steps = config.algo.kl, config.ckpt, planned_steps(config, prompts)
    if config.has_reference and kl.use_loss and kl.estimator == "k1" and not kl.unbiased_gradient:
        yield "As a loss, k1 does not pull the policy towards the reference. Use --algo.kl.estimator k2 or k3."
    if config.kl_in_reward and kl.estimator != "k1":
        yield f"In the reward, {kl.estimator} gives a biased gradient. Use k1, or add --algo.kl.use_loss."
    if config.algo.advantage.estimator == "none" and any(_reward_sources(config)):
        yield "With --algo.advantage.estimator none the reward is reported, and not trained on."
    if steps and config.critic.freezing_steps + 1 >= steps:
        yield f"--critic.freezing_steps {config.critic.freezing_steps} holds the actor still for the whole run."
    if re.search(r"\\n(?![a-z])", config.data.input_template or ""):  # but not TeX's \neq
        yield (
            r"--data.input_template holds \n as two characters, which the model will see. "
            r"For a line break, quote it as $'...' in Bash, or in double quotes in YAML."
        )
    wandb = config.logger.wandb
    if not wandb.key and (wandb.org or wandb.group or (wandb.run_name and not config.logger.tensorboard_dir)):
        yield "Nothing is sent to W&B without --logger.wandb.key. The value true uses the saved login."
    if config.eval.dataset and config.never_evaluates:
        yield "--eval.dataset is given, but --eval.steps -1 turns evaluation off."
    if ckpt.save_steps > 0 and ckpt.disable_ds and not ckpt.save_hf:
        yield "With --ckpt.disable_ds and without --ckpt.save_hf, a checkpoint holds no model."
