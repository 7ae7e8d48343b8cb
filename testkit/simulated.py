"""Workers that only sleep, under the real driver. The benchmarks and the scheduler's property tests use them.

A simulated model is a folder with a tokenizer, a config and the `Durations` of its roles.
"""

import asyncio
import json
import math
import random
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from async_rlhf import Trainer
from async_rlhf.checkpoints.automatic import RankNeeds
from async_rlhf.cluster.remote_value import fetch
from async_rlhf.engines.engine import Completion
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.worker.engine_server import EngineServer
from async_rlhf.worker.messages import FirstReplies


@dataclass(frozen=True)
class Durations:
    """In seconds. An engine decodes any number of sequences at once, so a batch takes as long as its longest."""

    decode: float = 0.0  # per token of a response
    forward: float = 0.0  # per token, for each scoring role
    train: float = 0.0  # per token
    sync: float = 0.0
    median_length: float = 0.25  # as a share of max_new_tokens; lengths are log-normal, and capped

    def length(self, seed: int, limit: int) -> int:
        return max(1, min(limit, round(random.Random(seed).lognormvariate(math.log(self.median_length * limit), 0.8))))


def save_simulated_model(folder: Path, durations: Durations) -> str:
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "x": 2}, unk_token="<unk>"))  # a prompt is one token
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>").save_pretrained(folder)
    for name, architecture in ((".", "LlamaForCausalLM"), ("reward", "LlamaForSequenceClassification")):
        PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(folder / name)
        config = LlamaConfig(
            hidden_size=64,
            num_hidden_layers=1,
            max_position_embeddings=8192,
            num_labels=1,
            architectures=[architecture],
        )
        config.save_pretrained(folder / name)
        (folder / name / "model.safetensors").touch()
    (folder / "durations.json").write_text(json.dumps(asdict(durations)))
    return str(folder)


class SleepingHost:
    """Stands in for `async_rlhf.worker.model_worker.ModelWorker`. Arrays and texts have their real sizes."""

    def __init__(self, ip, config, gpu, total_updates, functions):
        self.config = config
        self.durations = Durations(**json.loads(Path(config.actor.model_name_or_path, "durations.json").read_text()))
        self.versions = []  # when each version arrived at the engine
        self.paused, self.resumed = 0.0, asyncio.Event()  # by loads of served versions
        self.resumed.set()
        self.server = EngineServer(self)
        self.submit, self.collect, self.interrupt = self.server.submit, self.server.collect, self.server.close

    async def work(self, name, seconds):
        await asyncio.sleep(seconds)

    async def idle(self, *args):
        pass

    load = load_engine = open_link = prepare_sync = abort_sync = vacate = restore = vacate_engine = close = idle
    check_version = finish_saving = resume = idle

    async def generate(self, request):
        lengths = [self.durations.length(seed, request.sampling.max_new_tokens) for seed in request.seeds]
        await self.resumed.wait()
        start, paused = time.monotonic(), self.paused
        await self.work("generate", max(lengths) * self.durations.decode)
        if self.paused > paused:
            await asyncio.sleep(self.paused - paused)
        completions = []
        for seed, length in zip(request.seeds, lengths, strict=True):
            versions = np.zeros(length, np.int32)
            for arrived, version in self.versions:
                versions[max(0, math.ceil((arrived - start) / (self.durations.decode or 1e-9))) :] = version
            text = f"{seed % 1000:03} " * length
            ids, log_probs = np.zeros(length, np.int32), np.zeros(length, np.float32)
            completions.append(
                Completion(ids, {"log_probs": log_probs, "versions": versions}, "stop", text, text + "</s>")
            )
        return completions

    async def forward(self, role, share):
        trajectories = await asyncio.to_thread(share.trajectories)
        await self.work(f"{role}.forward", sum(len(t.last) for t in trajectories) * self.durations.forward)
        return None, {key: t.array("log_probs", 0.0) for key, t in zip(share.keys, trajectories, strict=True)}

    async def compute_rewards(self, role, share):
        _, scores = await self.forward(role, share)
        return {key: (len(values) % 7 / 7, False) for key, values in scores.items()}

    async def prepare(self, step):
        samples = step.samples
        for parts in step.scores.values():
            scored = {key for part in await asyncio.to_thread(fetch, parts) for key in part}
            assert scored >= set(samples.keys), "a sample is trained on without its scores"
        return {}, await asyncio.to_thread(samples.trajectories)

    async def count(self, experiences):
        return len(*await asyncio.to_thread(fetch, [experiences]))

    async def forward_backward(self, role, update, loss):
        if update.first:
            [self.trajectories] = await asyncio.to_thread(fetch, [update.experiences])
        tokens = sum(len(each.last) for each in self.trajectories[update.samples])
        await self.work(f"{role}.train", tokens * self.durations.train)
        return {}

    async def optim_step(self, role):
        return {}

    async def send_weights(self, version, keep_tower=False):
        await self.work("send", self.durations.sync)
        return WeightChecksum(version)

    async def receive_weights(self, version, keep_tower=False):
        await self.work("receive", self.durations.sync)
        self.versions.append((time.monotonic(), version))
        return WeightChecksum(version)

    def first_replies(self, prompts):
        return FirstReplies([], [], [])

    def find_collapse(self, first, trained):
        return None

    async def save_version(self, folder, version, vllm, last):
        return await self.send_weights(version)

    async def load_version(self, folder, version):
        """Replies in flight stand still for that long, as they do in a real engine."""
        self.paused += self.durations.sync
        self.resumed.clear()
        checksum = await self.receive_weights(version)
        self.resumed.set()
        return checksum

    def checkpoint_needs(self, role, folder):
        return RankNeeds("simulated", True, 2**40, 0, 0, 0)

    def start_saving(self, role, folder):
        folder.mkdir()
        (folder / "state").write_text(role)


class SimulatedTrainer(Trainer):
    _host = "testkit.simulated:SleepingHost"
