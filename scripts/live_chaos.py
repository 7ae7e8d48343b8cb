"""Kill `async-rlhf serve --live.enable` again and again, while clients ask it and rate its replies.

    python -m scripts.live_chaos --kills 20 --seed 0

Of six faults, three end all its processes and one the actor alone. In the other two, for some seconds, it can write no
file or open none. In the end every acknowledged rating must have been trained exactly once, with its value.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import resource
import socket
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from testkit import runs, tiny

KEY, CLIENTS, DEADLINE = "a-key", 4, 180
FAULTS = ("killed all", "killed the actor", "filled the disk", "killed all", "used up the files", "killed all")


class Service:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.output, self.log = folder / "run", folder / "log"
        (folder / "held-out.txt").write_text("\n".join(runs.prompts(8)))
        (folder / "reward.py").write_text("def reward(sample):\n    return len(sample.response)\n")
        self.flags = f"""serve --live.enable --actor.model_name_or_path {tiny.save_model(folder / "model")}
            --rollout.batch_size 4 --rollout.max_new_tokens 4 --data.flush_timeout 1 --data.max_len 64
            --ckpt.save_steps 3 --logger.samples_per_step -1 --cluster.device cpu
            --eval.dataset {folder}/held-out.txt --eval.steps 5 --reward.remote_url {folder}/reward.py
            --cluster.max_restarts 100 --ckpt.output_dir {self.output} --serve.port {self.port}""".split()

    async def start(self):
        with self.log.open("a") as log:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "async_rlhf", *self.flags),
                env=os.environ | {"ASYNC_RLHF_API_KEY": KEY},
                stdout=log,
                stderr=log,
            )

    def family(self):
        return [server := psutil.Process(self.process.pid), *server.children(recursive=True)]

    async def kill(self):
        family = self.family()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        await self.process.wait()
        await runs.eventually(lambda: not any(map(runs.is_alive, family)))

    def workers(self):
        return [process for process in self.family() if runs.is_alive(process) and "Worker" in process.name()]

    async def kill_actor(self):
        """Its process is younger than the serving engine's, which starts first."""
        before = self.log.read_text().count("Rolling back")
        max(self.workers(), key=psutil.Process.create_time).kill()
        await self.until(lambda: self.log.read_text().count("Rolling back") > before)

    async def starve(self, kind, seconds):
        """Set one limit of the server and its workers to 0 for a while."""
        usual = {process: process.rlimit(kind) for process in (psutil.Process(self.process.pid), *self.workers())}
        for process, (_, hard) in usual.items():
            process.rlimit(kind, (0, hard))
        await asyncio.sleep(seconds)
        for process, limits in usual.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(kind, limits)

    def lines(self, name):
        path = self.output / f"{name}.jsonl"
        with contextlib.suppress(FileNotFoundError):
            return [json.loads(line) for line in path.read_text().split("\n")[:-1]]  # the last may be half written
        return []

    async def until(self, condition):
        await runs.eventually(lambda: self.process.returncode is not None or condition(), DEADLINE)
        assert self.process.returncode is None, self.log.read_text()[-3000:]

    def steps_shown(self):
        return self.log.read_text().count("\nstep ")


async def client(http, rng, acknowledged, refused):
    """A rating is sent again until it is answered, also across a restart."""

    async def post(path, body):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with http.post(path, json=body) as response:
                    if response.status != 503:
                        return response.status, await response.json()
            await asyncio.sleep(0.1)

    while True:
        status, reply = await post("/v1/completions", {"prompt": f"q {rng.randrange(100)}:"})
        assert status == 200, reply
        await asyncio.sleep(rng.uniform(0, 0.6))
        status, _ = await post("/v1/feedback", {"id": reply["id"], "reward": (reward := rng.random())})
        (acknowledged if status == 200 else refused)[reply["id"]] = reward


async def main(kills, seed, folder):
    rng, service, acknowledged, refused = random.Random(seed), Service(folder), {}, {}
    await service.start()
    address, headers = f"http://127.0.0.1:{service.port}", {"authorization": f"Bearer {KEY}"}
    try:
        async with aiohttp.ClientSession(address, headers=headers) as http, asyncio.TaskGroup() as tasks:
            clients = [tasks.create_task(client(http, rng, acknowledged, refused)) for _ in range(CLIENTS)]
            for kill in range(1, kills + 1):
                shown = service.steps_shown()
                await service.until(lambda: service.steps_shown() > shown + 1)  # noqa: B023
                await asyncio.sleep(rng.uniform(0, 2))
                if (fault := FAULTS[(kill - 1) % len(FAULTS)]) == "killed all":
                    await service.kill()
                    await service.start()
                elif fault == "killed the actor":
                    await service.kill_actor()
                else:
                    limit = resource.RLIMIT_FSIZE if fault == "filled the disk" else resource.RLIMIT_NOFILE
                    await service.starve(limit, rng.uniform(3, 8))
                print(f"{kill}. {fault}, at {len(acknowledged)} ratings", flush=True)
            shown = service.steps_shown()
            await service.until(lambda: service.steps_shown() > shown + 1)
            for each in clients:
                each.cancel()
        await service.until(lambda: acknowledged.keys() <= {line["id"] for line in service.lines("samples")})
    finally:
        if service.process.returncode is None:
            await service.kill()

    lines = service.lines("samples")
    twice = sum(count > 1 for count in Counter(line["id"] for line in lines).values())
    lost = len(acknowledged.items() - {(line["id"], line["reward"]) for line in lines})
    print(f"{len(acknowledged)} acknowledged ratings: {lost} lost, {twice} trained twice. {len(refused)} refused.")
    return int(bool(lost or twice))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(asyncio.run(main(args.kills, args.seed, Path(scratch))))
