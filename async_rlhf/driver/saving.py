"""Checkpoints and exports, from the driver's side. The caller keeps training still while one is started."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from async_rlhf.checkpoints import folder as folders
from async_rlhf.checkpoints.store import Checkpoint, CheckpointStore, RunState
from async_rlhf.config import Config
from async_rlhf.driver.roles import Roles
from async_rlhf.tasks import cancel, gather, in_thread, observe

logger = logging.getLogger(__name__)


async def export(config: Config, roles: Roles, folder: Path) -> None:
    """Write the policy so that `from_pretrained` loads it. The folder never holds half a model."""
    staging = await in_thread(folders.stage, folder)
    try:
        await roles.actor.export(staging)
        if roles.critic and config.critic.save_value_network:
            await roles.critic.export(staging / "critic")
        await in_thread(folders.publish, staging, folder)
    finally:
        await in_thread(folders.discard, staging)


class Checkpointer:
    """Training pauses while the workers copy their state, and goes on while they write it. One is written at a time."""

    def __init__(self, config: Config, store: CheckpointStore, resumed: Checkpoint | None) -> None:
        self.latest = resumed  # the one to roll back to
        self._config = config
        self._store = store
        self._writing: asyncio.Task[Path] | None = None

    async def start(self, roles: Roles, state: RunState) -> asyncio.Task[Path]:
        await self.wait()
        if self._config.ckpt.save_hf:
            await export(self._config, roles, self._store.export_path(state.step))
        staging = await in_thread(self._store.begin, state.step)
        try:
            if not self._config.ckpt.disable_ds:
                await gather(*(role.start_saving(staging) for role in roles.trained))
        except BaseException:
            await in_thread(self._store.abort, staging)
            raise
        self._writing = asyncio.create_task(self._commit(roles, staging, state))
        self._writing.add_done_callback(observe)
        return self._writing

    async def _commit(self, roles: Roles, staging: Path, state: RunState) -> Path:
        try:
            if not self._config.ckpt.disable_ds:
                await gather(*(role.finish_saving() for role in roles.trained))
            checkpoint = await in_thread(self._store.commit, staging, state)
        finally:
            await in_thread(self._store.abort, staging)
        if not self._config.ckpt.disable_ds:
            self.latest = checkpoint
        return checkpoint.path

    async def wait(self) -> None:
        """Wait for the checkpoint that is being written, if there is one. Its failure is raised once."""
        if not (writing := self._writing):
            return
        await asyncio.wait([writing])
        if self._writing is writing:
            self._writing = None
        writing.result()

    async def check(self) -> None:
        """Raise if a checkpoint has failed in the background."""
        if self._writing and self._writing.done():
            await self.wait()

    async def abandon(self) -> None:
        writing, self._writing = self._writing, None
        await cancel([writing] if writing else [])


@dataclass
class Best:
    """The best evaluation so far, whose checkpoint is kept."""

    score: float | None = None
    step: int | None = None

    def improves(self, config: Config, step: int, evaluation: Mapping[str, float]) -> bool:
        key = config.ckpt.best_metric_key or next((name for name in sorted(evaluation) if name.endswith("_pass1")), "")
        if not evaluation or key == "none":
            return False
        if key not in evaluation:
            logger.warning(
                "No best checkpoint is kept: --ckpt.best_metric_key is not one of %s.", ", ".join(evaluation)
            )
            return False
        if self.score is not None and evaluation[key] <= self.score:
            return False
        self.score, self.step = evaluation[key], step
        return True
