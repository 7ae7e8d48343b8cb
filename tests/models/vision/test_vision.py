"""Packs with images give the log-probs and the gradient of a vision model's own forward, a sample at a time."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from async_rlhf.errors import OptionsError
from async_rlhf.models.compute import attention, shortcuts
from async_rlhf.models.compute.attention_trial import kernel_fault
from async_rlhf.models.compute.choices import tapped_kind
from async_rlhf.models.compute.routers import routed_layers
from async_rlhf.models.device import Device
from async_rlhf.models.io.checks import check_models
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.models.roles.reward import RewardModel
from async_rlhf.models.vision import images as vision
from async_rlhf.models.vision.processor import ImageProcessor
from async_rlhf.models.vision.towers import tower_parameters
from async_rlhf.placement.plan.finding import find_shape
from async_rlhf.routing import routing_arrays
from testkit import tiny, vision_models
from testkit.training import train_step
from testkit.vision_models import encode, image, own_log_probs, own_model
from tests.models import matrix
from tests.models.flash import stand_in
from tests.models.parallel.support import LORA, assert_same_as_one_rank
from tests.models.support import CPU, assert_close, first_gradients, make_config, make_experiences, save_value_model

IMAGES = {"data.max_images_per_prompt": 2, "data.max_len": 256, "actor.max_norm": 0, "actor.adam.lr": 1e-3}
FROZEN = {"actor.freeze_visual_encoder": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def build(kind):
        path = matrix.disturb(vision_models.save(tmp_path_factory.mktemp(kind), kind))
        try:
            ImageProcessor(make_config(path, IMAGES))
        except OptionsError as error:
            if "Install torchvision" not in str(error):
                raise
            pytest.skip("this transformers has its processor only with torchvision")
        return path

    return build


def sample(processor, text, images, response, mask=None):
    ids, placed = encode(processor, text.replace("@", processor.plain_mark), images)
    return tiny.trajectory(ids, response, mask, images=placed)


def samples(processor):
    """A group, its text with another image, a sample of text alone, and one that is shown an image after its reply."""
    shown, [placed] = encode(processor, f"\n{processor.plain_mark}:", [image(2, (64, 128))])
    first = sample(processor, "<s>@ what?", [image(0)], [20, 21, *shown, 22, 23], [1, 1, *[0] * len(shown), 1, 1])
    shift = len(first.last.prompt_ids) + 2
    return [
        sample(processor, "<s>@ what?", [image(0)], [10, 11, 12]),
        sample(processor, "<s>@ what?", [image(1)], [10, 11, 12]),
        sample(processor, "<s>@ what?", [image(0)], [10, 13, 14, 2]),
        sample(processor, "<s>no picture", [], [15, 16]),
        tiny.changed(first, images=(*first.last.images, placed.moved(shift))),
    ]


def own_scores(model, processor, trajectories):
    return [
        own_log_probs(model, processor, [*each.prompt_ids, *each.response_ids], each.images)[
            len(each.prompt_ids) - 1 + np.flatnonzero(each.action_mask)
        ]
        for each in (trajectory.last for trajectory in trajectories)
    ]


def as_arrays(scores):
    return [each.detach().numpy() for each in scores]


def encoded_images(network, monkeypatch):
    encoded, inputs = [], network.vision.processor.inputs
    monkeypatch.setattr(network.vision.processor, "inputs", lambda each: encoded.append(each) or inputs(each))
    return encoded


def assert_equals_own_forward(path, options, packs=True):
    actor, own = Actor(make_config(path, IMAGES | options), CPU, 1), own_model(path)
    processor = actor.network.vision.processor
    trajectories = samples(processor)
    expected = own_scores(own, processor, trajectories)
    assert actor.network.packs == packs and (expected[0] - expected[1]).abs().max() > 1e-3  # the image matters
    matrix.same(actor.forward(trajectories), as_arrays(expected))

    experiences = [replace(each, old_log_probs=None) for each in make_experiences(trajectories)]
    train_step(actor, experiences)
    advantages = torch.tensor(np.concatenate([each.advantages for each in experiences]))
    (-advantages * torch.cat(expected)).mean().backward()
    gradients = {name: each.grad for name, each in own.named_parameters() if each.grad is not None}
    assert any(gradients[name].any() for name in gradients.keys() & tower_parameters(own))
    matrix.same({name: each for name, each in first_gradients(actor).items() if name in gradients}, gradients)
    return actor


@pytest.mark.parametrize("kind", vision_models.MODELS)
def test_a_pack_equals_the_models_own_forward_and_so_does_the_export(saved, kind, tmp_path):
    actor = assert_equals_own_forward(saved(kind), {"actor.gradient_checkpointing_enable": True})
    processor = actor.network.vision.processor
    actor.export(tmp_path)
    after = actor.forward(samples(processor))
    matrix.same(as_arrays(own_scores(own_model(tmp_path), processor, samples(processor))), after)
    matrix.same(Reference(make_config(str(tmp_path), IMAGES), CPU).forward(samples(processor)), after)


def test_samples_whose_experts_part_inside_an_image_each_see_all_of_it(saved):
    actor = Actor(make_config(saved("gemma4"), IMAGES), CPU, 1)
    model, [plain, *_] = actor.network.model, samples(actor.network.vision.processor)
    kind, [placed] = tapped_kind(model), plain.last.images
    first = np.tile(np.arange(kind.chosen, dtype=np.int8), (len(plain.last), len(routed_layers(model)), 1))
    second = first.copy()
    second[(placed.start + placed.end) // 2] += 1
    pair = [tiny.changed(plain, arrays=routing_arrays(each, plain.last.reads)) for each in (first, second)]
    assert actor.network.packs
    matrix.same(actor.forward(pair), [actor.forward([each])[0] for each in pair])


def test_the_flash_kernel_lets_an_images_tokens_see_each_other(saved, monkeypatch):
    stand_in(monkeypatch)
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(attention, "attend_by_segment", None)
    assert assert_equals_own_forward(saved("gemma3"), {}).network.vision.two_way


def test_the_kernel_may_get_its_trial_inside_a_block_that_is_recomputed(saved, monkeypatch):
    """With a split, an update is the first forward that has so few heads and an image."""
    stand_in(monkeypatch)
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    actor = Actor(make_config(saved("gemma3"), IMAGES | {"actor.gradient_checkpointing_enable": True}), CPU, 1)
    experiences = make_experiences(samples(actor.network.vision.processor))
    kernel_fault.cache_clear()
    assert train_step(actor, experiences)["actor_grad_norm"] > 0


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "qwen3_vl"])
def test_a_model_that_cannot_be_packed_sees_all_the_same(saved, kind, monkeypatch):
    monkeypatch.setattr(shortcuts, "packing_fault", lambda *_: "it is on trial")
    assert_equals_own_forward(saved(kind), {}, packs=False)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "gemma4"])
def test_muon_leaves_a_towers_patches_and_positions_to_adamw(saved, kind):
    actor = Actor(make_config(saved(kind), IMAGES | {"actor.optim": "muon"}), CPU, 1)
    tower, state = tower_parameters(actor.network.model), actor._optimizer.state_dict()["state"]
    taken = [name for name in tower if "momentum" in state[name]]
    assert taken and not [name for name in taken if tower[name].dim() > 3 or "pos" in name]


def test_a_groups_image_is_encoded_once_and_another_image_shares_no_prefix(saved, monkeypatch):
    actor = Actor(make_config(saved("qwen3_vl"), IMAGES), CPU, 1)
    first, other, second, *_ = samples(actor.network.vision.processor)
    encoded = encoded_images(actor.network, monkeypatch)
    train_step(actor, make_experiences([first, other, second]))
    assert sorted(each.digest for each in encoded) == sorted([image(0).digest, image(1).digest])
    assert actor.network.computed == 2 * (len(first.last) - 1) - first.last.images[0].start + 2


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_a_frozen_tower_stays_as_it_is_and_encodes_an_image_once(saved, monkeypatch, lora):
    actor = Actor(make_config(saved("qwen2_5_vl"), IMAGES | FROZEN | lora | {"train.max_tokens_per_gpu": 8}), CPU, 2)
    trajectories, encoded = samples(actor.network.vision.processor), encoded_images(actor.network, monkeypatch)
    before = actor.forward(trajectories)
    train_step(actor, make_experiences(trajectories))
    assert len(encoded) == 3 and abs(actor.forward(trajectories)[0] - before[0]).max() > 1e-3
    assert_close(tower_parameters(actor.network.model), tower_parameters(own_model(saved("qwen2_5_vl"))), 0, 0)


def test_kept_features_stay_within_their_limit(saved, monkeypatch):
    monkeypatch.setattr(vision, "KEPT_FEATURE_BYTES", 5000)  # two images
    reference = Reference(make_config(saved("gemma3"), IMAGES), CPU)
    processor, encoded = reference.network.vision.processor, encoded_images(reference.network, monkeypatch)
    for seed in (0, 1, 0, 2, 0, 1):
        reference.forward([sample(processor, "@", [image(seed)], [5])])
    assert encoded == [image(0), image(1), image(2), image(1)]


def test_adapters_on_the_tower_are_trained_and_switched_off_for_the_reference(saved):
    actor = Actor(make_config(saved("qwen3_vl"), IMAGES | LORA), CPU, 1)
    trajectories = samples(actor.network.vision.processor)
    before = actor.forward(trajectories)
    train_step(actor, make_experiences(trajectories))
    assert any(gradient.any() for name, gradient in first_gradients(actor).items() if "visual" in name)
    assert_close(AdapterOffReference(actor).forward(trajectories), before)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_a_placeholder_that_the_policy_sampled_is_a_token_like_any_other(saved, kind):
    actor = Actor(make_config(saved(kind), IMAGES), CPU, 1)
    processor = actor.network.vision.processor
    plain, *_, later = samples(processor)
    stray = tiny.changed(later, response_ids=np.int32([processor.placeholder, *later.last.response_ids[1:]]))
    alone, packed = actor.forward([plain])[0], actor.forward([stray, plain])
    assert_close(packed[1], alone)
    assert np.isfinite(packed[0]).all() and train_step(actor, make_experiences([stray, plain]))["actor_grad_norm"] > 0


@pytest.mark.parametrize(
    ("kind", "options", "sharded"),
    [
        ("qwen3_vl", {"actor.gradient_checkpointing_enable": True}, {}),
        ("qwen3_vl", LORA, {"ds.ring_attn_size": 2}),
        ("gemma3", {}, {"ds.ring_attn_size": 2}),
        ("gemma3", FROZEN, {"ds.tensor_parallel_size": 2}),
    ],
)
def test_two_ranks_give_the_update_of_one_though_one_has_no_image(two_ranks, saved, kind, options, sharded):
    processor = ImageProcessor(make_config(saved(kind), IMAGES))
    for text in ("@" + "long text " * 3, "both @ share"):  # the second rank has none of the image, and then half
        trajectories = [sample(processor, text, [image(0)], [10, 11]), sample(processor, "z" * 9, [], [12, 13])]
        experiences = make_experiences(trajectories[: 1 if "ds.ring_attn_size" in sharded else 2])
        gentle = IMAGES | options | {"actor.adam.lr": 1e-4, "actor.max_norm": 1}
        assert_same_as_one_rank(two_ranks, Actor, saved(kind), gentle, sharded, experiences)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4"])
def test_in_bfloat16_the_actor_starts_as_its_reference(saved, kind):
    config, half = make_config(saved(kind), IMAGES), Device(CPU.torch, torch.bfloat16)
    actor = Actor(config, half, 1)
    assert actor.network.packs
    trajectories = samples(actor.network.vision.processor)
    assert_close(actor.forward(trajectories), Reference(config, half).forward(trajectories), 0, 0)
    assert train_step(actor, make_experiences(trajectories))["actor_grad_norm"] > 0


@pytest.mark.parametrize("kind", ["gemma3", "qwen2_5_vl"])  # whose checkpoints spell the names in older ways
def test_a_critic_sees_and_so_does_its_export_as_a_reward_model(saved, kind, tmp_path):
    critic = Critic(make_config(saved(kind), IMAGES), CPU, 1)
    trajectories = samples(critic.network.vision.processor)
    train_step(critic, make_experiences(trajectories))
    values = critic.forward(trajectories)
    assert abs(values[0] - values[1]).min() > 1e-5
    critic.export(tmp_path)
    config = make_config(saved(kind), IMAGES | {"reward.model_name_or_path": str(tmp_path)})
    check_models(config)
    shortened = [tiny.changed(each, response_ids=each.last.response_ids[:-1]) for each in trajectories]
    matrix.same([reward for reward, _ in RewardModel(config, CPU).forward(shortened)], [float(v[-1]) for v in values])


def test_a_reward_model_without_a_tower_judges_the_text_and_says_so(saved, tmp_path, caplog):
    path, output = save_value_model(tmp_path)
    config = make_config(saved("qwen3_vl"), IMAGES | {"reward.model_name_or_path": path})
    check_models(config)
    assert "without its images" in caplog.text
    [(reward, _)] = RewardModel(config, CPU).forward([sample(ImageProcessor(config), "x@y", [image(0)], [10])])
    assert reward == pytest.approx(output([*tiny.make_tokenizer().encode("xy"), 10])[-1].item(), abs=1e-4)


def test_what_cannot_see_is_refused_at_the_start(saved, model_of, tmp_path):
    with pytest.raises(OptionsError, match=r"has no vision tower.*max_images_per_prompt"):
        check_models(make_config(model_of("llama"), IMAGES))
    with pytest.raises(OptionsError, match=r"does not read 'do_image_spliting'.*'do_image_splitting'"):
        check_models(make_config(saved("idefics3"), IMAGES | {"data.processor_kwargs": {"do_image_spliting": False}}))

    file = Path(vision_models.save(tmp_path, "gemma3"), "processor_config.json")
    file.write_text(json.dumps({"image_seq_length": 9}))
    with pytest.raises(OptionsError, match=r"--ref.model_name_or_path.*other tokens of an image"):
        check_models(make_config(saved("gemma3"), IMAGES | {"ref.model_name_or_path": str(tmp_path)}))


def test_the_trial_refuses_a_model_whose_images_would_be_misplaced(saved, monkeypatch):
    monkeypatch.setattr(vision.Vision, "positions", lambda _, length, images: np.arange(length))
    with pytest.raises(OptionsError, match="other numbers than its own forward"):
        Reference(make_config(saved("qwen3_vl"), IMAGES), CPU)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_the_plan_is_not_under_what_the_tower_keeps(saved, kind):
    network, kept = Actor(make_config(saved(kind), IMAGES), CPU, 1).network, {}
    [placed] = sample(network.vision.processor, "@", [image(0)], [5]).last.images
    slots = network.vision.slots(placed)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), network.vision.showing([slots]):
        weights = {each.data_ptr() for each in network.model.parameters()}
    # A tiny tower's pixels outweigh it, which a real one's do not.
    pixels = network.vision.processor.inputs(image(0))["pixel_values"].nbytes
    measured = sum(each.untyped_storage().nbytes() for place, each in kept.items() if place not in weights) - pixels
    assert measured <= find_shape(saved(kind)).vision.kept(len(slots.indices), 4, recomputes=False) <= 3 * measured
