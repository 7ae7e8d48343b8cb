"""An image's file travels to an engine once, and a group's trajectories hold it once."""

import pickle
from dataclasses import replace

import numpy as np

from async_rlhf import train
from async_rlhf.types import PlacedImage, Trajectory, TrajectoryStats
from async_rlhf.worker import images
from async_rlhf.worker.engine_server import EngineServer
from async_rlhf.worker.messages import EngineRequest
from testkit import runs, tiny
from tests.engines.images import BLUE, RED, SIGHTED, TALL, request


def copy(value):
    """As another process gets it."""
    return pickle.loads(pickle.dumps(value))


def test_an_engine_gets_each_file_once_while_it_has_room_for_it(monkeypatch):
    monkeypatch.setattr(images, "HELD_BYTES", len(RED.file) + len(BLUE.file))
    sent, held = images.SentImages(), images.HeldImages()

    def send(*shown):
        """Those whose files travelled."""
        placed = tuple(PlacedImage(each, place, place + 1) for place, each in enumerate(shown))
        stripped = copy(sent.strip(EngineRequest(request([1] * len(shown), placed), for_training=False)))
        assert [each.image.file for each in held.restore(stripped).request.images] == [each.file for each in shown]
        assert sum(len(each.file) for each in held._images.values()) <= images.HELD_BYTES
        return [each.image for each in stripped.request.images if each.image.file]

    assert send(RED, RED) == [RED]
    assert send(RED, BLUE) == [BLUE]
    assert send(BLUE, RED) == []
    assert send(BLUE, RED, TALL) == [TALL]  # more than it has room for
    assert send(BLUE) == [BLUE]
    sent.clear()
    assert send(BLUE) == [BLUE]


def test_episodes_from_other_processes_share_their_images_and_only_equal_ones_share_a_prefix():
    red, blue = (tiny.sequence([1, 2, 2, 3], [4], images=(PlacedImage(each, 1, 3),)) for each in (RED, BLUE))
    episodes = [copy(Trajectory([blue, red])) for _ in range(3)]
    shared = pickle.dumps(images.sharing_images(episodes))
    assert pickle.dumps(episodes).count(RED.file) == 3
    assert shared.count(RED.file) == shared.count(BLUE.file) == 1

    alike = Trajectory([replace(red, response_ids=np.int32([5])), red])
    assert TrajectoryStats.of(alike).prompt_length == 4
    assert TrajectoryStats.of(episodes[0]).prompt_length == 7


async def test_a_run_sends_and_stores_an_image_once_for_all_its_samples(configure, vision_model, monkeypatch):
    submitted, stored, submit, collect = [], [], EngineServer.submit, EngineServer.collect

    async def noting_submit(server, requests, *rest):
        submitted.append(pickle.dumps(requests).count(RED.file))
        await submit(server, copy(requests), *rest)

    async def noting_collect(server):
        news, tokens = await collect(server)
        assert RED.file not in pickle.dumps(news)
        stored.append(pickle.dumps(tokens).count(RED.file))
        return news, tokens

    monkeypatch.setattr(EngineServer, "submit", noting_submit)
    monkeypatch.setattr(EngineServer, "collect", noting_collect)
    config = configure(SIGHTED | {"actor.model_name_or_path": vision_model("qwen3_vl")})
    await train(config, prompts=[{"prompt": "<image>what?", "images": [RED.file]}] * 8, reward=runs.letters)
    assert sum(submitted) == 1 and set(stored) == {1}
