"""A model without a training run, to evaluate or to serve. It has a run's workers, and so gives the same numbers."""

import contextlib
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from async_rlhf.checkpoints import disk, folder
from async_rlhf.checkpoints.locate import SavedPolicy, find_weights
from async_rlhf.cluster.cluster import Backend, Cluster, Reservations
from async_rlhf.config import Config
from async_rlhf.inputs.given import UserInputs
from async_rlhf.inputs.prompts import PromptInputs, open_inputs
from async_rlhf.options.tree import MODEL_OPTIONS
from async_rlhf.placement.layout import check_gpus, plan_layout
from async_rlhf.policy import Policy
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.evaluation.rewards import RewardEvaluator
from async_rlhf.run.resources import require_vllm
from async_rlhf.run.starting_models import reading_as, with_models_of, with_starting_models
from async_rlhf.tasks import IMPORTING, acquire, finish, in_thread
from async_rlhf.tracking import Recorder

logger = logging.getLogger(__name__)

_MODEL = "actor.model_name_or_path"
# These leave out the models and the prompts that only training needs, and keep away from a run's files and dashboards.
WITHOUT_TRAINING: dict[str, Any] = {
    "algo.advantage.estimator": "reinforce",
    "algo.kl.init_coef": 0,
    "live.enable": False,
    "train.max_staleness": None,
    "algo.plugin": None,
    "actor.policy_loss_type": "ppo",
    "algo.dynamic_filtering_enable": False,
    "ds.lora.rank": 0,
    "train.enable_ema": False,
    "data.prompt_dataset": None,
    "data.prompt_probs": None,
    "ckpt.save_steps": -1,
    "ckpt.load_enable": False,
    "ckpt.overwrite": False,
    "logger.tensorboard_dir": None,
    "logger.wandb.key": None,
}


@dataclass(frozen=True)
class OpenModel:
    config: Config  # it names the model that the workers load
    inputs: PromptInputs
    backend: Backend
    recorder: Recorder
    settings: WorkerSettings
    new_roles: Callable[[], RoleSet]  # they have not been started


async def evaluate_model(config: Config, cluster: Cluster) -> dict[str, float]:
    """Record an evaluation of the actor in the output folder, as step 0. `config` includes `WITHOUT_TRAINING`."""
    stack = contextlib.AsyncExitStack()
    try:
        model = await open_model(stack, config, cluster, "Evaluating")
        roles = model.new_roles()
        stack.push_async_callback(roles.stop)
        await roles.start(None, 0)
        policy = Policy(model.backend, roles.generator, roles.actor)
        evaluator = RewardEvaluator(
            model.config, model.inputs, policy, roles.models.values(), model.recorder, model.settings.timeline
        )
        return await evaluator.evaluate_if_due(0, last=True)
    finally:
        await finish(stack.aclose())


async def open_model(stack: contextlib.AsyncExitStack, config: Config, cluster: Cluster, verb: str) -> OpenModel:
    """The actor may be a model, an adapter, a checkpoint or a run's folder."""
    found = await in_thread(find_weights, Path(config.actor.model_name_or_path))
    saved = found if isinstance(found, SavedPolicy) else None
    # In the output folder, since all nodes see that.
    scratch = disk.scratch_path(await in_thread(Path(config.ckpt.output_dir).absolute), "model")
    stack.push_async_callback(in_thread, partial(shutil.rmtree, scratch, ignore_errors=True))
    # A checkpoint has the tokenizer and the context of its base, so slips are found before it is converted.
    reading = reading_as(config, saved) if saved else config
    others = [flag for flag in MODEL_OPTIONS if not (saved and flag == _MODEL)]
    reading = await in_thread(with_starting_models, reading, scratch, others)
    inputs = await open_inputs(stack, reading, UserInputs(trains=False), trained=saved.template if saved else None)
    loaded, config = inputs.config, with_models_of(inputs.config, config)
    logger.info("%s %s.", verb, saved or config.actor.model_name_or_path)

    reservations = Reservations(await stack.enter_async_context(cluster))
    machine = await reservations.backend.machine(config)
    check_gpus(config, machine)
    layout = plan_layout(config, machine)
    if layout.engine == "vllm":
        await in_thread(require_vllm, config)
    await acquire(stack, lambda: folder.claim(config), folder.Claim.release)
    if saved:
        await in_thread(_convert, saved, scratch / "actor", config, layout.gpu)
        loaded = loaded.updated({_MODEL: str(scratch / "actor")})

    devices = await stack.enter_async_context(reservations.reserve(layout, config.cluster.placement_timeout))
    settings = WorkerSettings(loaded, layout.gpu, 0, cluster.worker_class)  # no updates, so no optimizer's state
    recorder = await acquire(
        stack,
        lambda: Recorder(config, resume_step=0, total_steps=0),
        lambda recorder: recorder.close(settings.timeline.take_spans()),
    )
    return OpenModel(
        loaded, inputs, reservations.backend, recorder, settings, lambda: RoleSet(settings, layout, machine, devices)
    )


def _convert(saved: SavedPolicy, target: Path, config: Config, gpu: bool) -> None:
    with IMPORTING:
        from async_rlhf.run.conversion import convert
    convert(saved, target, config.ds.param_dtype if gpu else config.cluster.cpu_dtype)
