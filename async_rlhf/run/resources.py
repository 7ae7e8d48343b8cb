"""`RunResources`: what lasts for a whole run, across rollbacks."""

from dataclasses import dataclass
from typing import Generic

from async_rlhf.checkpoints.manifest import RunState
from async_rlhf.cluster.cluster import Backend, Devices
from async_rlhf.config import Config
<<<<<<< ours
from async_rlhf.placement.layout import Layout
=======
from async_rlhf.data.feed import other_prompts
from async_rlhf.errors import OptionsError, PlacementError
from async_rlhf.inputs.base import Inputs
from async_rlhf.inputs.given import UserInputs
from async_rlhf.live.inputs import can_gate
from async_rlhf.live.opening import open_feedback
from async_rlhf.live.service import LiveService
from async_rlhf.placement import plan
from async_rlhf.placement.layout import Layout, check_gpus, plan_layout
>>>>>>> theirs
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.run.checkpointer import Checkpointer
from async_rlhf.run.evaluation.evaluator import InputsT
from async_rlhf.run.status import TrainingStatus
from async_rlhf.tracking import Recorder


@dataclass(frozen=True)
class RunResources(Generic[InputsT]):
    """A run's inputs, its devices and its folder. `open_run` makes it."""

    config: Config
    inputs: InputsT
    backend: Backend
    machine: Machine
    layout: Layout
    devices: dict[str, Devices]
    settings: WorkerSettings
    recorder: Recorder
    checkpointer: Checkpointer
    planned_steps: int | None
    status: TrainingStatus

<<<<<<< ours
    @property
    def resumed(self) -> RunState | None:
        """The state from which new workers go on: that of the latest checkpoint."""
        return self.checkpointer.latest.state if self.checkpointer.latest else None
=======
def require_vllm(config: Config) -> None:
    if not importlib.util.find_spec("vllm"):
        raise OptionsError(
            "This run generates with vLLM, which is not installed. Install this package with its vllm extra "
            "(pip install '.[vllm]' in the checkout), or pass --rollout.engine transformers, which is slower on GPUs."
        )
>>>>>>> theirs
