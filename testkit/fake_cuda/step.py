"""A step on fake CUDA, as the first GPU of the actor's group sees it.

The driver's own roles and scheduler make the calls, and a real `ModelWorker` answers them. Other ranks are silent.
vLLM is a stand-in that holds nothing while it sleeps, its weights during a sync, and its whole share when it generates.
"""

import asyncio
import contextlib
import math
from operator import attrgetter
from pathlib import Path
from unittest import mock

import numpy as np
import torch.distributed as dist

from async_rlhf.algorithms.updates import LossSpec
from async_rlhf.batch import PromptGroup
from async_rlhf.checkpoints.tensors import Saver
from async_rlhf.cluster.cluster import Devices
from async_rlhf.cluster.device_group import DeviceGroup
from async_rlhf.cluster.inline import InlineProcess
from async_rlhf.cluster.remote_value import RemoteValue
from async_rlhf.cluster.worker import CallResult
from async_rlhf.models.compute.packing import ModelInput, micro_batches
from async_rlhf.models.io.nf4 import plain_shapes
from async_rlhf.models.parallel.experts import ExpertSplit
from async_rlhf.models.parallel.ranks import Ranks
from async_rlhf.models.parallel.ulysses import SequenceSplit
from async_rlhf.placement.budget import engine_share, token_budget
from async_rlhf.placement.layout import plan_layout
from async_rlhf.placement.parallelism import Parallelism
from async_rlhf.placement.plan.finding import find_shape
from async_rlhf.roles.model_role import ExperienceBatch
from async_rlhf.roles.role import WorkerSettings
from async_rlhf.roles.role_set import RoleSet
from async_rlhf.routing import expert_dtype, routing_arrays
from async_rlhf.text.allowed import pack_allowed
from async_rlhf.types import Experience, Prompt, Response, Sample, TrajectoryStats
from async_rlhf.worker.messages import TrajectoryRef
from async_rlhf.worker.model_worker import ModelWorker
from testkit import tiny
from testkit.fake_cuda.gpu import fake_gpu

MICRO_BATCHES = 2  # per lease; from the second on, the gradients lie beside the activations


def sampled(config, shape, prompt, response):
    """A trajectory with the masks, the likeliest tokens and the experts that an engine would report."""
    trajectory, kept, top = tiny.trajectory(prompt, response), config.rollout.top_k, config.algo.score_centering
    ids = np.tile(np.arange(max(kept, top), dtype=np.int32), (len(response), 1))
    arrays = {"kept_ids": ids[:, :kept]} if kept else {}
    if kept:  # as under a grammar too
        arrays["allowed"] = np.array(
            [pack_allowed(bytes([255, index % 256])) for index in range(len(response))], object
        )
    if top:
        arrays |= {"top_ids": ids[:, :top], "top_log_probs": np.full((len(response), top), -3, np.float32)}
    routed = [block for block in shape.blocks if block.experts]
    if routed and config.replays_routing:
        length, chosen = len(prompt) + len(response), np.arange(routed[0].routes, dtype=expert_dtype(routed[0].experts))
        arrays |= routing_arrays(np.tile(chosen, (length, len(routed), 1)), np.arange(len(prompt), length) - 1)
    return tiny.changed(trajectory, arrays=trajectory.last.arrays | arrays)


class Process:
    """A worker that answers at once, in this thread."""

    ray_lost = None
    until_unresponsive = InlineProcess.until_unresponsive

    def __init__(self, answer):
        self._answer = answer

    def call(self, method, args, keep):
        reply = CallResult(0.0, 0.0, self._answer(method, *args))
        if keep and reply.value:
            reply.value, reply.stored = reply.value[0], RemoteValue(value=reply.value[1])
        future = asyncio.get_running_loop().create_future()
        future.set_result(reply)
        return future

    async def kill(self):
        pass


class Simulation:
    def __init__(self, config, machine, gpu, shape):
        self.config, self.layout, self.machine, self.gpu = config, plan_layout(config, machine), machine, gpu
        self.calls, self._shape = [], shape
        self.worker = None
        self._colocated = "rollout" in self.layout.groups[0].roles
        self._engine = 0  # the bytes that vLLM holds on this GPU
        self._checksum = None
        self._lease = "start"

    async def run(self):
        """The start, a step and a checkpoint, with the leases in the order in which loop.py asks for them."""
        config, layout = self.config, self.layout
        devices = {g.name: Devices(g, DeviceGroup(g.name), Placement(self, g)) for g in layout.groups}
        roles = RoleSet(WorkerSettings(config, layout, self.machine, devices, 100))
        await roles.start(None, 0)
        rollouts, experiences = self._samples()
        self._lease = "generation"
        async with roles.pool.lease(1, shared=True):
            self.on_first_engine("generate")
        for role in dict.fromkeys([*roles.scoring, roles.actor]):
            self._lease = f"{role.name} scoring"
            await role.score(rollouts, 1)
        for role in roles.trained:
            self._lease = f"{role.name} update"
            async with role.training(1, ExperienceBatch(experiences, len(experiences.value), {})) as updates:
                for update in updates:
                    await role.forward_backward(update, LossSpec(0.01))
                    await role.optim_step()
        self._lease = "sync"
        await roles.pool.sync()
        self._lease = "checkpoint"
        for role in roles.trained if config.ckpt.save_steps > 0 else ():
            await role.start_saving(Path(config.ckpt.output_dir))
        await roles.stop()
        self.worker.sync.sender.close()

    def _samples(self):
        """Groups of samples that give each rank micro-batches as large as any can be."""
        config = self.config
        grid = Parallelism.of(config, self.layout.groups[0].size)
        budget, packs = grid.sequence * token_budget(config, True), self.worker.models.actor.network.packs
        longest = config.rollout.max_new_tokens
        prompt = config.data.max_len - longest
        groups, size, length = 1, 1, longest  # per micro-batch
        if packs and budget > config.data.max_len:  # the responses are shortened until they fill the budget
            most = config.rollout.n_samples_per_prompt
            groups = math.ceil(budget / (prompt + most * longest))
            size = min(most, math.ceil((budget // groups - prompt) / longest))
            length = (budget // groups - prompt) // size
        ranks, shape = grid.data, self._shape
        forking = [[4] * fork + [3] * (length - fork) for fork in range(size)]  # a tree as deep as it can be
        made = [
            [sampled(config, shape, [number + 3] * prompt, response) for response in forking]
            for number in range(groups * MICRO_BATCHES * ranks)
        ]
        mine = [
            ModelInput.of_actions(trajectory.last) for group in made[: groups * MICRO_BATCHES] for trajectory in group
        ]
        assert len(micro_batches(mine, budget, None if packs else 1)) == MICRO_BATCHES

        stored, rollouts = RemoteValue(value=dict(enumerate(made))), []
        for group_id, group in enumerate(made):
            responses = [Response(Sample("", ""), TrajectoryStats.of(trajectory)) for trajectory in group]
            rollouts.append(PromptGroup(group_id, Prompt(group_id, "", group[0].last.prompt_ids)))
            rollouts[-1].fill(responses, TrajectoryRef(stored, group_id))
        ones = np.ones(length, np.float32)
        return rollouts, RemoteValue(
            value=[Experience(trajectory, *[ones] * 5) for group in made for trajectory in group]
        )

    def on_first_rank(self, method, *args):
        if method == "create":
            self.worker = ModelWorker("127.0.0.1", *args[1:])
            return None
        if method == "sync.send" and self._colocated:  # the engine receives meanwhile
            model = self.worker.models.actor.network.model
            with self.gpu, plain_shapes(model):
                weights = sum(parameter.numel() for parameter in model.parameters())
            self._engine = max(self._engine, 2 * weights // self.config.vllm.tensor_parallel_size)
        usage = self.gpu.begin()
        with self.gpu:
            value = attrgetter(method)(self.worker)(*args)
        if method == "sync.send":
            self._checksum = value
        name = method.removeprefix("models.").removeprefix("checkpoints.")
        self._record(f"{name}({args[0]})" if args and isinstance(args[0], str) else name, usage)
        return value

    def on_other_rank(self, method, *args):
        return dict.fromkeys(args[1].keys, (0.0, False)) if method == "models.compute_rewards" else None

    def on_first_engine(self, method, *args):
        if method == "engine.vacate":
            self._engine = 0
        elif method in ("engine.load_vllm", "generate") and self._colocated:
            self._engine = int(engine_share(self.config, True) * self.machine.gpu_memory)
            self._record(method, self.gpu.begin())
        return self.on_other_engine(method)

    def on_other_engine(self, method, *args):
        return self._checksum if method == "sync.receive" else None

    def _record(self, call, usage):
        left = {"held": self.gpu.live["cuda"], "reserved": self.gpu.reserved, "engine": self._engine}
        self.calls.append({"lease": self._lease, "call": call, **left, **vars(usage)})


class Placement:
    def __init__(self, simulation, group):
        self._simulation, self._group = simulation, group
        self._spawned = 0

    async def spawn(self, devices, threads):
        """The models' ranks start before the engines."""
        simulation, self._spawned = self._simulation, self._spawned + 1
        if self._group.roles == ("rollout",) or self._spawned > self._group.size:
            return Process(simulation.on_first_engine if 0 in devices else simulation.on_other_engine)
        return Process(simulation.on_first_rank if devices == [0] else simulation.on_other_rank)


class Discard:
    """A wire whose reader takes each bucket at once."""

    def send(self, bucket):
        pass

    def close(self):
        pass


def simulate(config, machine, fault=contextlib.nullcontext, load=1):
    """The calls that the first GPU served, in order, each with its `Usage` and what it left behind."""
    real_max, real_sizes, copies = Ranks.max, ExpertSplit.sizes, []
    shape = find_shape(config.actor.model_name_or_path)

    def same_on_all_ranks(ranks, value):
        real_max(ranks, value)
        return value

    def on_the_last_stretch(split, group):  # whose recurrent layers take a sample whole
        split.group, split.rank, split.size = group, group.size() - 1, group.size()

    def by_load(split, leaving, arriving, routes):  # every rank sends the first `load` times its share
        real_sizes(split, leaving, arriving, routes)
        ranks = split.group.size()
        first = routes * min(load, ranks) // ranks
        return [first, *map(len, np.array_split(np.empty(routes - first), ranks - 1))], [first] * ranks

    def hold(saver, state, folder, outcome):  # all roles' copies wait for the disk together
        copies.append(state)
        outcome.set_result(None)

    with (
        fake_gpu(machine.gpu_memory) as gpu,
        mock.patch.object(Ranks, "max", same_on_all_ranks),
        mock.patch.object(SequenceSplit, "__init__", on_the_last_stretch),
        mock.patch.object(ExpertSplit, "sizes", by_load),
        mock.patch.object(Saver, "_write", hold),
        mock.patch.object(dist, "new_group"),
        mock.patch("async_rlhf.weight_sync.connection.open_wire", lambda *_: Discard()),
        fault(),
    ):
        simulation = Simulation(config, machine, gpu, shape)
        asyncio.run(simulation.run())
        return simulation.calls
