"""Rank processes that serve many tests."""

import faulthandler
import multiprocessing
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch.distributed as dist

from async_rlhf.models.parallel.ranks import join_ranks
from tests.models.support import CPU

PRELOADED = ["tests.models.parallel.support", "async_rlhf.models.adapters.lora", "async_rlhf.models.parallel.sharding"]
PRELOADED += ["peft.tuners.lora.bnb", "transformers.models.qwen3_moe.modeling_qwen3_moe"]  # seconds on every rank


class RankDiedError(Exception):
    """A rank's process ended during a call."""


def join_on_cpus(store, rank, size):
    join_ranks(CPU, store, rank, size, timedelta(seconds=120))


class RankGroup:
    """Processes in one gloo group. Calling it runs a function on every rank, and gives their results.

    After a failure the ranks are out of step, so the next call starts new ones.
    """

    def __init__(self, size, tmp_path_factory, join=join_on_cpus, start="forkserver"):
        self.size, self.tmp_path_factory, self.join, self.start = size, tmp_path_factory, join, start
        self.processes = {}  # by the pipe to each

    def __call__(self, function, *arguments):
        try:
            if not self.processes:
                self._start()
            for pipe in self.processes:
                pipe.send((function, arguments))
            results = {}
            while waiting := self.processes.keys() - results.keys():
                results |= {pipe: self._receive(pipe) for pipe in wait(waiting)}
            return [results[pipe] for pipe in self.processes]
        except BaseException as error:
            deaths = self._deaths() if isinstance(error, Exception) else None
            self.close()
            if deaths:  # The other ranks' errors only follow from it.
                raise RankDiedError(deaths) from error
            raise

    def close(self):
        for process in self.processes.values():
            process.kill()
        for pipe, process in self.processes.items():
            process.join()
            pipe.close()
        self.processes = {}

    def _start(self):
        self.folder = self.tmp_path_factory.mktemp("ranks")
        context = multiprocessing.get_context(self.start)
        context.set_forkserver_preload(PRELOADED)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, self.folder, rank, self.size, self.join))
            with theirs:
                process.start()
            self.processes[ours] = process

    def _receive(self, pipe):
        result, error = pipe.recv()
        if error:
            raise error
        return result

    def _deaths(self):
        # A process's sockets close a moment before its exit code is known.
        wait([process.sentinel for process in self.processes.values()], timeout=1)
        return "\n".join(
            f"rank {rank} ended with exit code {process.exitcode}\n{(self.folder / f'crash{rank}').read_text()}"
            for rank, process in enumerate(self.processes.values())
            if not process.is_alive()
        )


def serve(pipe, folder, rank, size, join):
    with open(folder / f"crash{rank}", "w") as crash:
        faulthandler.enable(crash)
        join(dist.FileStore(str(folder / "store"), size), rank, size)
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((function(*arguments), None))
            except Exception as error:
                error.add_note(f"On rank {rank}: {traceback.format_exc()}")
                pipe.send((None, error))
