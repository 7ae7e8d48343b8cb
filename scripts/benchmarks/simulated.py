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
from types import SimpleNamespace

import numpy as np

from async_rlhf import Trainer
from async_rlhf.cluster.stored import fetch
from async_rlhf.driver.desk import Desk
from async_rlhf.rollout.engine import Completion
from async_rlhf.rollout.sync.receipt import Receipt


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
    """Stands in for `async_rlhf.driver.host.Host`. Arrays and texts have their real sizes."""

    def __init__(self, ip, config, gpu, total_updates):
        self.config = config
        self.durations = Durations(**json.loads(Path(config.actor.model_name_or_path, "durations.json").read_text()))
        self.versions = []  # when each version arrived at the engine
        self.engine = self.actor = self.critic = self.ref = self.reward = SimpleNamespace(
            vacate=self.idle, restore=self.idle
        )
        self.sender = self.receiver = self
        self.desk = Desk(self)
        self.interrupt = self.desk.close

    async def work(self, name, seconds):
        await asyncio.sleep(seconds)

    async def idle(self, *args):
        pass

    load = load_engine = open_link = abort_sync = close = idle

    async def generate(self, request):
        lengths = [self.durations.length(seed, request.sampling.max_new_tokens) for seed in request.seeds]
        start = time.monotonic()
        await self.work("generate", max(lengths) * self.durations.decode)
        completions = []
        for seed, length in zip(request.seeds, lengths, strict=True):
            versions = np.zeros(length, np.int32)
            for arrived, version in self.versions:
                versions[max(0, math.ceil((arrived - start) / (self.durations.decode or 1e-9))) :] = version
            text = f"{seed % 1000:03} " * length
            ids, log_probs = np.zeros(length, np.int32), np.zeros(length, np.float32)
            completions.append(Completion(ids, log_probs, versions, "stop", text, text + "</s>"))
        return completions

    async def forward(self, role, share):
        trajectories = await asyncio.to_thread(share.trajectories)
        await self.work(f"{role}.forward", sum(map(len, trajectories)) * self.durations.forward)
        return None, {key: t.log_probs.copy() for key, t in zip(share.keys, trajectories, strict=True)}

    async def judge(self, share):
        _, scores = await self.forward("reward", share)
        return {key: (len(values) % 7 / 7, False) for key, values in scores.items()}

    async def advantages(self, samples, rewards, truncated, scores, kl_coef):
        for parts in filter(None, scores.values()):
            scored = {key for part in await asyncio.to_thread(fetch, parts) for key in part}
            assert scored >= set(samples.keys), "a sample is trained on without its scores"
        return {}, await asyncio.to_thread(samples.trajectories)

    async def train(self, role, experiences, *args):
        [trajectories] = await asyncio.to_thread(fetch, [experiences])
        await self.work(f"{role}.train", sum(map(len, trajectories)) * self.durations.train)
        return {}

    async def send(self, version):
        await self.work("send", self.durations.sync)
        return Receipt(version)

    async def receive(self, version):
        await self.work("receive", self.durations.sync)
        self.versions.append((time.monotonic(), version))
        return Receipt(version)


class SimulatedTrainer(Trainer):
    _host = "scripts.benchmarks.simulated:SleepingHost"
