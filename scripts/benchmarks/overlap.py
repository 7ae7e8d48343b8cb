"""What overlapping gains with real models.

python -m scripts.benchmarks.overlap scoring    # the gathered forwards against OpenRLHF's blocking order
python -m scripts.benchmarks.overlap reward     # how much of a slow reward server's delay each mode hides
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from async_rlhf import Cluster, Trainer
from async_rlhf.batch import PromptGroup
from scripts.benchmarks.dispatch import ROLES, openrlhf_order
from scripts.benchmarks.pipeline import MODES
from scripts.benchmarks.workloads import workload

DELAY = 2.0


async def scoring(folder, cluster):
    """One batch of `sentiment-ppo`, scored again and again by its two groups of one worker each."""
    async with Trainer(workload("sentiment-ppo").updated({"ckpt.output_dir": folder}), cluster=cluster) as trainer:
        loop = trainer._attempt
        rollouts = [PromptGroup(*pair) for pair in enumerate(await trainer._run.inputs.feed.take(32))]
        await asyncio.gather(*(loop.source.generate(rollout, 1) for rollout in rollouts))
        groups = {name: loop.roles.models[name].group.name for name in ROLES}

        def forward(name):
            return loop.roles.models[name].score(rollouts, 1)

        async def gathered(forward, groups):
            await asyncio.gather(*map(forward, ROLES))

        times = {gathered: [], openrlhf_order: []}
        for _ in range(6):
            for order, seconds in times.items():
                start = time.perf_counter()
                await order(forward, groups)
                seconds.append(time.perf_counter() - start)
    ours, blocking = (statistics.median(seconds[1:]) for seconds in times.values())
    print(f"Median of 5: gathered {ours:.2f} s, OpenRLHF's order (a re-implementation) {blocking:.2f} s.")
    print(f"Gain: {blocking / ours:.2f}")


class SlowReward(BaseHTTPRequestHandler):
    delay = 0.0

    def do_POST(self):
        [query] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["query"]
        time.sleep(self.delay)
        body = json.dumps({"rewards": [query.count("e") / len(query)]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def idle_seconds(metrics):
    """How long the actor's group had no work in a step."""
    [busy] = (share for key, share in metrics.items() if key.startswith(("busy/actor", "busy/all")))
    return (1 - busy) * metrics["timing/step_total"]


async def reward(folder, cluster):
    """`sentiment` with a server as its reward. Each run has 4 measured steps without the delay, and 4 with it.

    It compares idle time, since the time of the work itself varies between steps by as much as the delay.
    """
    print(f"| mode | actor idle, seconds per step | with a {DELAY:g} s reward | delay hidden |\n|---|---|---|---|")
    with Server(("127.0.0.1", 0), SlowReward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base = {"reward.model_name_or_path": None, "reward.class_label": None, "ckpt.overwrite": True}
        base |= {"reward.remote_url": f"http://127.0.0.1:{server.server_port}", "ckpt.output_dir": folder}
        for name, options in MODES.items():
            config = workload("sentiment").updated(base | {f"train.{key}": value for key, value in options.items()})
            settle = config.staleness + 1  # steps until a change has passed through the pipeline
            means = []
            async with Trainer(config, cluster=cluster) as trainer:
                steps = trainer.steps()
                for SlowReward.delay in (0.0, DELAY):
                    idle = [idle_seconds((await anext(steps)).metrics) for _ in range(settle + 4)]
                    means.append(statistics.fmean(idle[settle:]))
            print(f"| {name} | {means[0]:.2f} | {means[1]:.2f} | {1 - (means[1] - means[0]) / DELAY:.0%} |", flush=True)
        server.shutdown()


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["scoring", "reward"])
    benchmark = {"scoring": scoring, "reward": reward}[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as folder:
        async with Cluster() as cluster:
            await benchmark(folder, cluster)


if __name__ == "__main__":
    asyncio.run(main())
