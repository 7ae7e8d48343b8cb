"""Real images through a whole vLLM engine. Without torchvision, the CPU build can run only SmolVLM's architecture."""

import asyncio

import numpy as np
import pytest
import pytest_asyncio

from async_rlhf.engines.vllm.prompts import RequestPrompts
from async_rlhf.errors import WorkerError
from async_rlhf.models.vision.processor import ImageProcessor
from async_rlhf.weight_sync.checksum import confirm
from async_rlhf.weight_sync.files import write_tower, write_weights
from async_rlhf.weight_sync.update import WeightUpdate
from testkit import vision_models
from tests.engines.images import BLUE, RED, SIGHTED, TALL, gap, nudge, own_log_probs, prompt, request
from tests.engines.rig import LONG_PROMPT, Rig, make_config

pytestmark = [pytest.mark.vllm, pytest.mark.asyncio(loop_scope="module")]

FINER = {"data.processor_kwargs": {"size": {"longest_edge": 168}}}  # not the model's own, so vLLM must be told


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(vision_model):
    rig = await Rig.start(make_config(vision_model("idefics3"), "vllm", **SIGHTED | FINER), colocated=True)
    await rig.sync()
    yield rig
    await rig.close()


@pytest.fixture(scope="module")
def processor(rig):
    return ImageProcessor(rig.config)


async def test_images_and_sampled_placeholders_give_the_models_own_log_probs(rig, processor):
    stray = [5, processor.placeholder, processor.placeholder]
    ids, images = prompt(processor, RED, before=stray)
    requests = [
        request(*prompt(processor, RED, TALL), seeds=(1, 2, 3)),
        request([*ids, processor.placeholder], images),
        request(*prompt(processor, before=stray)),
    ]
    assert await gap(rig, processor, *requests) < 1e-3


async def test_the_same_text_with_another_image_shares_no_cache(rig, processor):
    ids, red = prompt(processor, RED)
    _, blue = prompt(processor, BLUE)
    asked = [request([*ids, *LONG_PROMPT], images, episode=0) for images in (red, blue)]
    for each in asked:
        assert await gap(rig, processor, each) < 1e-3
    [first], [second] = [await rig.engine.generate(each) for each in asked]
    assert abs(first.log_probs[0] - second.log_probs[0]) > 2e-3


async def test_a_trained_tower_reaches_new_replies_and_those_in_flight(rig, processor):
    ids, images = prompt(processor, RED)
    asked = request([*ids, *LONG_PROMPT], images)  # so that the one in flight finds all of its image in the cache
    assert await gap(rig, processor, asked) < 1e-3
    nudge(rig.actor, only_tower=True)
    assert await gap(rig, processor, asked) > 0.01

    begun = asyncio.Event()
    long = request(asked.prompt_ids, asked.images, tokens=200, temperature=0, listener=lambda _: begun.set())
    flight = asyncio.create_task(rig.engine.generate(long))
    await begun.wait()
    await rig.sync()
    [done] = await flight
    assert await gap(rig, processor, asked) < 1e-3
    model = vision_models.own_model(rig.config.actor.model_name_or_path)
    model.load_state_dict(rig.actor.network.model.state_dict())
    new = done.versions == rig.version
    assert new.any()
    np.testing.assert_allclose(done.log_probs[new], own_log_probs(model, processor, long, done)[new], atol=1e-3)


async def test_a_sample_whose_pixels_the_core_lacks_is_sent_again(rig, processor, monkeypatch):
    monkeypatch.setattr(RequestPrompts, "_has_sent", property(lambda _: True, lambda *_: None), raising=False)
    assert await gap(rig, processor, request(*prompt(processor, vision_models.image(7)), seeds=(1, 2))) < 1e-3


async def test_an_image_that_vllm_makes_other_tokens_of_is_refused(rig, processor, monkeypatch):
    render = rig.engine.llm.renderer.render_cmpl_async
    other = {"mm_processor_kwargs": {"do_image_splitting": False}}
    monkeypatch.setattr(
        rig.engine.llm.renderer, "render_cmpl_async", lambda prompts, **rest: render([prompts[0] | other], **rest)
    )
    with pytest.raises(WorkerError, match="vLLM makes other tokens of an image of 96 x 64 pixels"):
        await rig.engine.generate(request(*prompt(processor, vision_models.image(8))))


async def test_the_tower_is_kept_through_a_sync_until_the_engine_discards_it(rig, processor, tmp_path):
    [receiver], asked = rig.receivers, request(*prompt(processor, TALL))
    whole = await rig.sync()
    for name, parameter in rig.actor.network.model.named_parameters():
        parameter.data *= 1.5 if "text_model" in name else 1
    await rig.engine.vacate()
    assert receiver.needs == "trained"
    kept = await rig.sync("trained")
    assert kept.names == whole.names and kept.digest != whole.digest
    assert await gap(rig, processor, asked) < 1e-3

    dtype = rig.device.compute_dtype
    write_tower(rig.actor.weights(dtype, checkpoint_names=True, part="tower"), tmp_path, 1 << 20)
    write_weights(rig.actor.weights(dtype, checkpoint_names=True, part="text"), tmp_path, 1 << 20)
    for holds in ("everything", "trained"):
        confirm(kept, [await receiver.load(tmp_path, WeightUpdate(kept.version, holds))])

    await rig.engine.discard()
    assert receiver.needs == "everything"
    with pytest.raises(WorkerError, match=r"model\.connector.* was not written"):
        await rig.sync("trained")
    await rig.connect()
    await rig.sync()
    assert await gap(rig, processor, asked) < 1e-3
