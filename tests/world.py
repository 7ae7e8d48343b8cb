"""The real driver over workers that sleep for random times, wait at gates, fail and die."""

import asyncio
import random
from collections import Counter

from async_rlhf import Cluster
from async_rlhf.errors import WorkerLostError
from testkit.simulated import SimulatedTrainer, SleepingHost


class World:
    """What the workers of one run do, and what was seen of them."""

    def __init__(self, seed=0, death_rate=0.0, error_rate=0.0):
        self.random = random.Random(seed)
        self.death_rate, self.error_rate = death_rate, error_rate
        self.log = []
        self.clashes = []
        self.gates = {}


class WatchedHost(SleepingHost):
    """One process is one device group here, so it can see by itself whether two roles overlap."""

    world = None

    def __init__(self, *args):
        super().__init__(*args)
        self.active = Counter()
        self.roles = []
        self.loaded = False

    async def load(self, role):
        self.roles.append(role)

    async def load_engine(self, share_model):
        await self.work("load_engine", 0)
        self.loaded = True

    async def receive_weights(self, version, keep_tower):
        assert self.loaded, "weights for an engine that has not been loaded"
        return await super().receive_weights(version, keep_tower)

    async def start_saving(self, role, folder):
        folder.mkdir()
        (folder / "state").write_text(role)

    finish_saving = resume = SleepingHost.idle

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
            replaceable = self.roles in (["ref"], ["reward"]) or (not self.roles and self.versions)
            if replaceable and world.random.random() < world.death_rate:
                raise WorkerLostError("injected death")
            if world.random.random() < world.error_rate:
                raise ValueError("injected error")
        finally:
            self.active[name] -= 1


class WatchedTrainer(SimulatedTrainer):
    _host = f"{__name__}:WatchedHost"


def trainer_of(config, cluster=None, **given):
    return WatchedTrainer(config, cluster=cluster or Cluster("inline"), **given)
