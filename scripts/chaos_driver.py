"""The command line as scripts/chaos.py runs it: it reports its steps, answers requests, and ends when told."""

import asyncio
import contextlib
import os
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

from async_rlhf import Cluster, Trainer, WorkerError, cli
from async_rlhf.cli import train
from async_rlhf.tasks import cancel

CLIENTS = {"answers-short": 1, "answers-long": 8}  # a file that grows by a byte for each answer, and their length


class ServingTrainer(Trainer):
    async def __aenter__(self):
        await super().__aenter__()
        self.folder = Path(self.config.ckpt.output_dir).parent
        asks = (self.folder / "ask").exists()
        self.clients = [asyncio.create_task(self.ask(name, length)) for name, length in CLIENTS.items() if asks]
        return self

    async def __aexit__(self, *error):
        await cancel(self.clients)
        await super().__aexit__(*error)

    async def steps(self):
        async for step in super().steps():
            (self.folder / "step").write_text(str(step.number))
            yield step
            with contextlib.suppress(OSError, ValueError):
                if step.number >= int((self.folder / "last-step").read_text()):
                    return

    async def ask(self, name, length):
        with (self.folder / name).open("ab", buffering=0) as answers:
            while True:
                try:
                    [reply] = await self.generate(["q:"], max_new_tokens=length)
                    assert 1 <= len(reply.token_ids) <= length
                    answers.write(b".")
                except WorkerError:
                    pass  # it met the death of the actor
                except Exception:
                    (self.folder / "output.txt").open("a", buffering=1).write(traceback.format_exc())
                    os._exit(3)
                await asyncio.sleep(0.05)


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, it would be ignored
    train.Trainer = ServingTrainer
    train.Cluster = partial(Cluster, worker_class="scripts.chaos_worker:PausingWorker")
    sys.exit(cli.main(sys.argv[1:]))
