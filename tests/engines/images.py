"""Prompts with images for the tests of both engines, and what their replies are held against."""

import asyncio

import numpy as np
import torch

from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.models.vision.towers import tower_parameters
from testkit import vision_models

RED, BLUE, TALL = vision_models.image(0), vision_models.image(1), vision_models.image(2, (64, 128))
SIGHTED = {"data.max_images_per_prompt": 2, "data.max_len": 512}
FROZEN = SIGHTED | {"actor.freeze_visual_encoder": True}


def prompt(processor, *images, before=(), text="what?"):
    """Its ids, and where the images lie."""
    marks = " and ".join([processor.plain_mark] * len(images))
    ids, placed = vision_models.encode(processor, f"hi\n{marks}\n{text}", images)
    return [*before, *ids], tuple(each.moved(len(before)) for each in placed)


def request(ids, images, seeds=(0,), tokens=4, temperature=1.0, **fields):
    return Request(np.int32(ids), seeds, Sampling(tokens, temperature), images=images, **fields)


@torch.no_grad()
def nudge(actor, *, only_tower=False):
    """Move every trained weight, as a large update would."""
    model, generator = actor.network.model, torch.Generator().manual_seed(0)
    for parameter in tower_parameters(model).values() if only_tower else model.parameters():
        if parameter.requires_grad:
            parameter += torch.randn(parameter.shape, generator=generator) / 20


async def gap(rig, processor, *requests):
    """The largest difference between the engine's log-probs and those of the actor's weights in their own forward."""
    model = vision_models.own_model(rig.config.actor.model_name_or_path)
    model.load_state_dict(dict(rig.actor.weights(torch.float32, checkpoint_names=False)))
    answers = await asyncio.gather(*map(rig.engine.generate, requests))
    return max(
        np.abs(completion.log_probs - own_log_probs(model, processor, asked, completion)).max()
        for asked, completions in zip(requests, answers, strict=True)
        for completion in completions
    )


@torch.no_grad()
def own_log_probs(model, processor, request, completion):
    """Those of the reply, by the model's own forward.

    That fills every placeholder with an image. So one that is text gets a new id, which the model reads as the old.
    """
    placeholder, settings = processor.placeholder, model.config.get_text_config()
    ids, alias = np.concatenate([request.prompt_ids, completion.token_ids]), settings.vocab_size
    is_text = ids == placeholder
    for _, start, end in request.images:
        is_text[start:end] = False
    ids[is_text] = alias
    read_as = settings.pad_token_id if model.config.model_type == "gemma4" else placeholder

    def move_logit(_, args, output):
        moved = torch.cat([output.logits, output.logits[..., placeholder, None]], -1)
        output.logits = moved.index_fill(-1, torch.tensor(placeholder), -torch.inf)

    with (
        model.get_input_embeddings().register_forward_pre_hook(lambda _, a: a[0].masked_fill(a[0] == alias, read_as)),
        model.register_forward_hook(move_logit),
    ):
        log_probs = vision_models.own_log_probs(
            model, processor, ids, request.images, request.sampling.temperature or 1
        )
    return log_probs[len(request.prompt_ids) - 1 :].numpy()
