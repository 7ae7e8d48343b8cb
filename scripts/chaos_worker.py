"""The product's worker, which says where it runs and pauses in a save or a sync when scripts/chaos.py asks."""

import os
import time
from pathlib import Path

from async_rlhf.worker.model_worker import ModelWorker


class PausingWorker(ModelWorker):
    def __init__(self, *args):
        super().__init__(*args)
        self.models.load = _followed_by(self.models.load, self._loaded)
        self.engine.load = _followed_by(self.engine.load, lambda *_: self._announce("rollout"))
        self.checkpoints.start_saving = _followed_by(self.checkpoints.start_saving, lambda *_: self._trap("save"))

    def _loaded(self, role, spec):
        self._announce(role)
        if role == "actor":
            weights = self.models.actor.weights

            def pausing(*args, **kwargs):
                for index, item in enumerate(weights(*args, **kwargs)):
                    if index == 10:  # some buckets have gone, and some have not
                        self._trap("sync")
                    yield item

            self.models.actor.weights = pausing

    def _announce(self, role):
        (Path(self.config.ckpt.output_dir).parent / f"pid-{role}").write_text(str(os.getpid()))

    def _trap(self, moment):
        trap = Path(self.config.ckpt.output_dir).parent / f"trap-{moment}"
        if trap.exists():
            trap.with_suffix(".sprung").touch()
        while trap.exists():
            time.sleep(0.01)


def _followed_by(method, then):
    def both(*args):
        method(*args)
        then(*args)

    return both
