"""The real driver over workers that sleep for random times, wait at gates, fail and die."""

import asyncio
import random
from collections import Counter

from async_rlhf import Cluster, Trainer
from async_rlhf.errors import WorkerLostError
from testkit.simulated import SimulatedWorker


class World:
    """What the workers of one run do, and what was seen of them."""

    def __init__(self, seed=0, death_rate=0.0, error_rate=0.0):
        self.random = random.Random(seed)
        self.death_rate, self.error_rate = death_rate, error_rate
        self.log = []
        self.clashes = []
        self.gates = {}


class WatchedWorker(SimulatedWorker):
    """One process is one device group here, so it can see by itself whether two roles overlap."""

    world = None

    def __init__(self, *args):
        super().__init__(*args)
        self.active = Counter()

    async def work(self, name, seconds):
        world = self.world
        allowed = [{"generate"}, {"load_engine"}, {"send", "receive"}] + [
            {"generate", "receive"}
        ] * self.config.train.partial_rollout_enable
        if +self.active and not any({name, *+self.active} <= together for together in allowed):
            world.clashes.append((name, *+self.active))
        self.active[name] += 1
        world.log.append(name)
        try:
            if gate := world.gates.get(name):
                await gate()
            await asyncio.sleep(world.random.expovariate(1000) if world.random.random() < 0.7 else 0)
            roles = self.models.roles
            replaceable = roles in (["ref"], ["reward"]) or (not roles and self.engine.arrivals)
            if replaceable and world.random.random() < world.death_rate:
                raise WorkerLostError("injected death")
            if world.random.random() < world.error_rate:
                raise ValueError("injected error")
        finally:
            self.active[name] -= 1


def watched_cluster():
    return Cluster("inline", worker_class=f"{__name__}:WatchedWorker")


def trainer_of(config, cluster=None, **given):
    return Trainer(config, cluster=cluster or watched_cluster(), **given)
