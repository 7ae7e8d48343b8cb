"""The product's own worker, with real models, whose forwards wait for each other through files."""

import time
from pathlib import Path
from unittest import mock

from async_rlhf.worker.model_worker import ModelWorker
from async_rlhf.worker.models import WorkerModels


class GatedModels(WorkerModels):
    """The run ends only if forwards on different groups really run at the same time."""

    def forward(self, role, share):
        train = self.config.train
        self._mark(f"{role} began")
        if not train.colocate_all:
            if role in ("critic", "ref") and not (train.colocate_actor_ref and train.colocate_critic_reward):
                self._await("ref began" if role == "critic" else "critic began")
            if role == "actor" and train.colocate_actor_ref and train.colocate_critic_reward:
                self._await("critic ended")  # which follows the reward model's, on the other group
        result = super().forward(role, share)
        self._mark(f"{role} ended")
        return result

    def _mark(self, event):
        Path(self.config.ckpt.output_dir, event).touch()

    def _await(self, event):
        deadline = time.monotonic() + 60
        while not Path(self.config.ckpt.output_dir, event).exists():
            assert time.monotonic() < deadline, f"waited in vain for: {event}"
            time.sleep(0.005)


class GatedWorker(ModelWorker):
    def __init__(self, *args):
        with mock.patch("async_rlhf.worker.model_worker.WorkerModels", GatedModels):
            super().__init__(*args)
