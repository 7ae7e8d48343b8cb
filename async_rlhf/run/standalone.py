"""A model that is evaluated or served without a training run. Its engines load its files, and nothing is trainable."""

import contextlib
import gc
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from async_rlhf.algorithms import RoleSpec, algorithm_of
from async_rlhf.checkpoints import disk
from async_rlhf.cluster.cluster import Cluster, Reservations
from async_rlhf.config import Config
from async_rlhf.inputs.given import UserInputs
from async_rlhf.inputs.prompts import PromptInputs, open_inputs
from async_rlhf.options.tree import MODEL_OPTIONS
from async_rlhf.placement.groups import GroupLayout
from async_rlhf.placement.layout import Layout, check_gpus, plan_layout
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.policy_roles import PolicyRoles
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.run.evaluation.rewards import RewardEvaluator
from async_rlhf.run.folder.claim import claim
from async_rlhf.run.folder.weights import SavedPolicy, find_weights
from async_rlhf.run.starting_models import reading_as, with_models_of, with_starting_models
from async_rlhf.run.workers import require_vllm
from async_rlhf.serving.responder import PolicyResponder
from async_rlhf.tasks import IMPORTING, acquire, cancel, finish, in_thread, spawn
from async_rlhf.tracking import Recorder

logger = logging.getLogger(__name__)

_MODEL = "actor.model_name_or_path"
# The beginnings of the names of options that would bring in what only training needs, or touch a run's files.
_TRAINING_ONLY = (
    *("algo.", "live.", "ref.", "critic.", "ds.lora.", "actor.policy_loss_type", "data.prompt_dataset"),
    *(
        "data.prompt_probs",
        "train.max_staleness",
        "train.enable_ema",
        "ckpt.adapter_only",
        "ckpt.load_enable",
        "ckpt.overwrite",
    ),
    *("logger.tensorboard_dir", "logger.wandb.", "ds.load_in_4bit"),
)


def without_training(options: Mapping[str, Any]) -> dict[str, Any]:
    """A run's options, for its model alone. By default there would be a critic and a reference to check and place."""
    kept = {name: value for name, value in options.items() if not name.startswith(_TRAINING_ONLY)}
    return kept | {"algo.advantage.estimator": "reinforce", "algo.kl.init_coef": 0}


async def evaluate_model(config: Config, cluster: Cluster) -> dict[str, float]:
    """Record an evaluation of the model in the output folder, as step 0."""
    stack = contextlib.AsyncExitStack()
    try:
        model = await _CheckedModel.open(stack, config, cluster, "Evaluating")
        await acquire(stack, lambda: claim(model.named), contextlib.ExitStack.close)
        policy, roles = await model.reserve(stack)
        recorder = await acquire(
            stack,
            lambda: Recorder(model.named, resume_step=0, total_steps=0),
            lambda recorder: recorder.close(roles.settings.timeline.take_spans()),
        )
        stack.callback(roles.settings.timeline.skip)  # which traces the rewards and the tools
        await roles.start(None, 0)
        return await RewardEvaluator(model.inputs, policy, roles, recorder).evaluate_if_due(0, last=True)
    finally:
        await finish(stack.aclose())


async def serve_model(stack: contextlib.AsyncExitStack, config: Config, cluster: Cluster) -> PolicyResponder:
    """Start the model's engines, which answer until `stack` is closed."""
    model = await _CheckedModel.open(stack, config, cluster, "Loading")
    policy, roles = await model.reserve(stack)
    await roles.start(None, 0)
    engines, rollout, tasks = policy.engines, model.named.rollout, set[Any]()
    assert engines
    stack.push_async_callback(cancel, tasks)
    room = rollout.max_sequences * len(engines.engines)
    responder = PolicyResponder(
        model.inputs.prompter,
        rollout,
        lambda request: spawn(tasks, policy.generate(request, 0)),
        room,
        failure=lambda: engines.failure,
    )
    stack.push_async_callback(responder.close)
    return responder


@dataclass(frozen=True)
class _CheckedModel:
    """A model, an adapter, a checkpoint or a run's folder, with its inputs open. It holds no devices yet."""

    named: Config  # with the models as the user has named them
    inputs: PromptInputs
    saved: SavedPolicy | None
    scratch: Path  # for converted models
    specs: dict[str, RoleSpec]
    worker_class: str
    reservations: Reservations
    machine: Machine
    layout: Layout

    @classmethod
    async def open(cls, stack: contextlib.AsyncExitStack, config: Config, cluster: Cluster, verb: str) -> Self:
        name = config.actor.model_name_or_path
        found = await in_thread(find_weights, Path(name))
        # In the output folder, since all nodes see that.
        scratch = disk.scratch_path(await in_thread(Path(config.ckpt.output_dir).absolute), "model")
        stack.push_async_callback(in_thread, partial(shutil.rmtree, scratch, ignore_errors=True))
        if isinstance(found, SavedPolicy):  # it has its base's tokenizer and context, so slips show before converting
            saved, reading = found, reading_as(config, found)
        else:
            saved, reading = None, config if found == Path(name) else config.updated({_MODEL: str(found)})
        others = [flag for flag in MODEL_OPTIONS if flag != _MODEL]
        reading = await in_thread(with_starting_models, reading, scratch, others)
        if reading.replays_routing:  # nothing is trained, so the engines need record no experts
            reading = reading.updated({"actor.no_routing_replay": True})
        inputs = await open_inputs(stack, reading, UserInputs(trains=False), trained=saved.template if saved else None)
        config = with_models_of(inputs.config, config)
        logger.info("%s %s.", verb, saved or name)

        reservations = Reservations(await stack.enter_async_context(cluster))
        machine, specs = await reservations.backend.machine(config), _frozen_roles(config)
        layout = _beside_roles(config, machine, specs) if specs else _engines_alone(config, machine)
        if layout.engine == "vllm":
            await in_thread(require_vllm, config)
        return cls(config, inputs, saved, scratch, specs, cluster.worker_class, reservations, machine, layout)

    async def reserve(self, stack: contextlib.AsyncExitStack) -> tuple[PolicyRoles, RoleSet]:
        """Convert the model if need be, and reserve the devices. The roles have not been started."""
        config, layout = await in_thread(self._loadable), self.layout
        devices = await stack.enter_async_context(self.reservations.reserve(layout, config.cluster.placement_timeout))
        roles = RoleSet(WorkerSettings(config, layout, self.machine, devices, 0, self.worker_class), self.specs)
        stack.push_async_callback(roles.stop)
        return PolicyRoles(self.reservations.backend, roles.pool), roles

    def _loadable(self) -> Config:
        """The options with a model that the engines can read. vLLM reads no adapter or quantised one. Blocking."""
        config, target = self.inputs.config, self.scratch / "actor"
        with IMPORTING:
            from async_rlhf.models.io.formats import ModelFiles
        if not self.saved and (self.layout.engine != "vllm" or ModelFiles.read(config, "actor").is_as_stored):
            return config
        with IMPORTING:
            from async_rlhf.run.conversion import convert
        dtype = config.ds.param_dtype if self.layout.gpu else config.cluster.cpu_dtype
        convert(self.saved or config.actor.model_name_or_path, target, dtype)
        gc.collect()  # the model that was converted has reference cycles
        return config.updated({_MODEL: str(target)})


def _frozen_roles(config: Config) -> dict[str, RoleSpec]:
    """The models that score an evaluation's replies: a reward model, or a teacher and the policy itself."""
    specs = algorithm_of(config).roles.items()
    return {name: replace(spec, trained=False) for name, spec in specs if spec.evaluates or spec.output == "reward"}


def _beside_roles(config: Config, machine: Machine, specs: Mapping[str, RoleSpec]) -> Layout:
    """A run's layout, with only the engines and these roles."""
    check_gpus(config, machine)
    layout, wanted = plan_layout(config, machine), {*specs, "rollout"}
    groups = [replace(group, roles=tuple(role for role in group.roles if role in wanted)) for group in layout.groups]
    return replace(layout, groups=tuple(group for group in groups if group.roles))


def _engines_alone(config: Config, machine: Machine) -> Layout:
    """--vllm.num_engines engines, or else as many as fill the devices that an actor would have."""
    changes: dict[str, Any] = {"train.colocate_all": True, "vllm.num_engines": None}
    changes |= {"ds.tensor_parallel_size": 1, "ds.expert_parallel_size": 1}
    changes |= {"train.async_enable": False, "train.partial_rollout_enable": False}
    if number := config.vllm.num_engines:
        changes |= {"actor.num_nodes": None, "actor.num_gpus_per_node": None}
    layout = _beside_roles(config.updated(changes), machine, {})
    if not number:
        return layout
    width = config.vllm.tensor_parallel_size if layout.engine == "vllm" else 1
    bundles = (width,) * (number * config.vllm.tensor_parallel_size // width)
    return replace(layout, groups=(GroupLayout("rollout", ("rollout",), bundles, spread=False),), engines=len(bundles))
