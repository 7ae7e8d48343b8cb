"""What the tests of both engines hold a reply to a prompt with images against."""

import numpy as np
import torch

from tests import vision_models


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
        log_probs = vision_models.own_log_probs(model, processor, ids, request.images, request.sampling.temperature)
    return log_probs[len(request.prompt_ids) - 1 :].numpy()
