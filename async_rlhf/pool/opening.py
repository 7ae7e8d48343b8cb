"""From a pool's options to its running base."""

import contextlib
from typing import TYPE_CHECKING

from async_rlhf.cluster.cluster import Cluster
from async_rlhf.config import Config
from async_rlhf.config.environments import NO_PROMPTS, NO_REWARDS
from async_rlhf.errors import OptionsError
from async_rlhf.inputs.base import open_prompter, read_models
from async_rlhf.options.tree import OPTIONS
from async_rlhf.placement import plan
from async_rlhf.pool.base import SharedBase
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.run.starting_models import with_starting_models
from async_rlhf.run.workers import OwnWorkers
from async_rlhf.serving.prompter import Prompter
from async_rlhf.tasks import in_thread

if TYPE_CHECKING:
    from async_rlhf.models.io.checks import ModelFacts

USUAL_RANK = 16
LONGEST_SERVED = 32_768  # tokens, unless --data.max_len asks for more
# The beginnings of the names of options that only a run has. They would bring in more roles than the base.
_RUN_ONLY = (
    *("algo.", "live.", "ref.", "critic.", "teacher.", "reward.", "eval.", "logger.", "actor.policy_loss_type"),
    *("train.enable_ema", "train.max_staleness", "train.partial_rollout_enable", "ckpt.load_enable"),
)


def pool_options(config: Config) -> Config:
    """The options for a base and its engines alone. Their LoRA options are the defaults of its policies."""
    if config.algo.name != "rl":
        raise OptionsError(f"These options are for {config.algo.name}. Give the pool --actor.model_name_or_path.")
    given = {name: option.value(config) for name, option in OPTIONS.items() if option.is_given(config)}
    kept = {name: value for name, value in given.items() if not name.startswith(_RUN_ONLY)}
    alone = {"algo.advantage.estimator": "reinforce", "algo.kl.init_coef": 0, "actor.lr_scheduler": "constant"}
    return Config(**kept | NO_PROMPTS | NO_REWARDS | alone | {"ds.lora.rank": config.ds.lora.rank or USUAL_RANK})


async def open_base(stack: contextlib.AsyncExitStack, asked: Config, cluster: Cluster) -> tuple[SharedBase, Prompter]:
    """Check the model, reserve the devices, and start the workers."""
    config = pool_options(asked)
    # A checkpoint is converted into the output folder, and stays there, since saved adapters name it as their base.
    config, facts = await in_thread(_read_base, await in_thread(with_starting_models, config))
    prompter = await in_thread(open_prompter, config, facts)

    workers = OwnWorkers(cluster)
    machine = await workers.machine(stack, config)
    layout = await workers.layout(config, machine)
    config = await in_thread(plan.with_fitting_budget, config, layout, machine)
    devices = await workers.reserve(stack, layout, config.cluster.placement_timeout)
    settings = WorkerSettings(config, layout, machine, devices, None, workers.worker_class)
    base = SharedBase(workers.backend, settings, asked)
    stack.push_async_callback(base.close)
    await base.until_up()
    return base, prompter


def _read_base(config: Config) -> tuple[Config, "ModelFacts"]:
    """Tinker's clients cannot say how long their inputs are, so they get the model's context. Blocking."""
    if config.serve.tinker and not OPTIONS["data.max_len"].is_given(config):
        context = read_models(config.updated({"data.max_len": 2}), weights=False)[1].context_length
        config = config.updated({"data.max_len": min(context or LONGEST_SERVED, LONGEST_SERVED)})
    return read_models(config)
