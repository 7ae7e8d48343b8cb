"""Finds the experts that --ds.expert_parallel_size would split in a model. No weights are read."""

from copy import deepcopy

import torch
from transformers import MODEL_MAPPING, AutoModel, AutoModelForCausalLM, PreTrainedModel

from async_rlhf.models.compute.routers import has_experts
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.loading import quietly
from async_rlhf.models.parallel.experts import planned_experts
from async_rlhf.placement.mixtures import Mixture


def mixture_of(model: PreTrainedModel) -> Mixture | None:
    """None for a dense model."""
    if not has_experts(model):
        return None
    counts = frozenset(len(next(experts.parameters())) for experts in planned_experts(model))
    return Mixture(model.config.model_type, counts)


def read_mixture(files: ModelFiles) -> Mixture | None:
    auto = AutoModel if type(files.settings) in MODEL_MAPPING else AutoModelForCausalLM
    with quietly(), torch.device("meta"):
        model = auto.from_config(deepcopy(files.settings), attn_implementation="eager", experts_implementation="eager")
    mixture = mixture_of(model)
    return mixture and mixture._replace(kind=files.settings.model_type)  # it may have built the text model alone
