"""A frozen tower reaches each engine once, and a trained one after every step."""

from pathlib import Path

import pytest

from async_rlhf import Trainer
from async_rlhf.errors import CheckpointError, WorkerError
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.vision.processor import ImageProcessor
from async_rlhf.roles.weight_transfer import WeightTransfer
from async_rlhf.weight_sync import files
from testkit import runs
from testkit.vision_models import png
from tests.engines.images import FROZEN, RED, SIGHTED, gap, nudge, prompt, request
from tests.engines.rig import LORA, Rig, make_config, receiver_for, start_engine
from tests.live.support import train_on
from tests.models.support import CPU

PICTURES = [{"prompt": "<image>what?", "images": [png(row % 3)]} for row in range(16)]


@pytest.fixture
def sent(monkeypatch):
    """For each time that the actor gave out weights: whether any were the tower's."""
    found, weights = [], Actor.weights

    def noting(*args, **kwargs):
        tensors = list(weights(*args, **kwargs))
        found.append(any("vis" in name or "connector" in name for name, _ in tensors))
        return iter(tensors)

    monkeypatch.setattr(Actor, "weights", noting)
    return found


@pytest.fixture
async def start(vision_model):
    rigs = []

    async def start(kind, transport, options):
        """The engine starts from another checkpoint, so its tower is wrong until a sync brings the actor's."""
        config = make_config(vision_model(kind), **options)
        engine = await start_engine(make_config(vision_model(kind, 1), **options), CPU)
        rigs.append(rig := Rig(config, CPU, Actor(config, CPU, None), [engine], transport))
        if transport == "broadcast":
            await rig.connect()
        return rig, ImageProcessor(config)

    yield start
    for rig in rigs:
        await rig.close()


@pytest.mark.parametrize(("kind", "transport", "lora"), [("gemma3", "local", {}), ("qwen3_vl", "broadcast", LORA)])
async def test_a_sync_without_the_tower_has_the_checksum_of_one_with_it(start, sent, kind, transport, lora):
    rig, processor = await start(kind, transport, FROZEN | lora)
    asked, [receiver] = request(*prompt(processor, RED)), rig.receivers
    assert await gap(rig, processor, asked) > 0.01 and receiver.needs == "everything"
    first = await rig.sync()
    nudge(rig.actor)
    assert receiver.needs == "trained"
    sent.clear()
    kept = await rig.sync("trained")
    assert sent == [False] and await gap(rig, processor, asked) < 1e-4
    assert first.digest != kept.digest == (await rig.sync()).digest

    rig.receivers = [receiver_for(rig.engine, rig.config, rig.device)]  # one that has loaded nothing
    if transport == "broadcast":
        await rig.connect()
    with pytest.raises(WorkerError, match=r"vis.* is missing"):
        await rig.sync("trained")


@pytest.mark.parametrize("lora", [{}, LORA])
async def test_a_trained_tower_is_synced(start, lora):
    rig, processor = await start("qwen3_vl", "local", SIGHTED | lora)
    asked = request(*prompt(processor, RED), episode=0)
    await rig.sync()
    assert await gap(rig, processor, asked) < 1e-4
    nudge(rig.actor, only_tower=True)
    assert await gap(rig, processor, asked) > 1e-3
    await rig.sync()
    assert await gap(rig, processor, asked) < 1e-4


@pytest.mark.slow
async def test_a_run_sends_a_frozen_tower_first_and_to_an_engine_that_restarts(
    configure, vision_model, ray_address, monkeypatch
):
    kept, ask = {}, WeightTransfer._ask_actor

    def noting(generator, turn, call):
        if call.method == "sync.send":
            kept.setdefault(call.args[0].version, []).append(call.args[0].holds == "trained")
        return ask(generator, turn, call)

    monkeypatch.setattr(WeightTransfer, "_ask_actor", noting)
    options = {"actor.model_name_or_path": vision_model("qwen3_vl"), "cluster.address": ray_address}
    config = configure(FROZEN | options | {"actor.adam.lr": 0.02, "vllm.num_engines": 1})
    async with Trainer(config, prompts=PICTURES, reward=runs.letters) as trainer:
        async for step in trainer.steps():
            if step.number == 2:
                runs.worker_processes(trainer, "rollout")[0].kill()
    assert step.metrics["restarts"] == 1
    assert (kept[0], kept[1], kept[2][-1], kept[3]) == ([False], [True], False, [True])
    assert max(line["logprob_gap"] for line in runs.lines(config, "metrics")) < 1e-3


async def test_live_versions_share_one_file_of_a_frozen_tower(configure, vision_model, sent, monkeypatch):
    read, load_file = [], files.safetensors.torch.load_file
    monkeypatch.setattr(files.safetensors.torch, "load_file", lambda path: (read.append(path), load_file(path))[1])
    live = {"live.enable": True, "live.kept_versions": 2, "rollout.n_samples_per_prompt": 1}
    model = {"actor.model_name_or_path": vision_model("qwen3_vl"), "algo.advantage.estimator": "reinforce"}
    config = configure(FROZEN | live | model | {"ckpt.load_enable": True})
    served = Path(config.ckpt.output_dir, "served")
    async with Trainer(config) as trainer:
        await train_on(trainer)
        assert (await train_on(trainer))[1]["logprob_gap"] < 1e-3
    assert sent == [True, False, False, False]
    towers = sorted(served.glob("version*/tower-*"))
    assert [path.parent.name for path in towers] == ["version1", "version2"] and towers[0].samefile(towers[1])
    # Each version is checked whole before it gets its name. Only the first tower is then loaded.
    assert {path.parent.name for path in read if path.match("version*/tower-*")} == {"version0"}

    async with Trainer(config) as trainer:  # its engine has no tower yet, and the folder that first held it is gone
        assert trainer.served_version == 2
        towers[0].write_bytes(towers[0].read_bytes()[:-4] + b"\1\2\3\4")
        with pytest.raises(CheckpointError, match="damaged"):
            await trainer.pin(1)
