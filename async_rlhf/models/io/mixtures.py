"""Checks that a run's models have experts that --ds.expert_parallel_size can split. No weights are read."""

from collections.abc import Mapping
from copy import deepcopy

import torch
from transformers import MODEL_MAPPING, AutoModel, AutoModelForCausalLM, PreTrainedModel

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.io.loading import quietly
from async_rlhf.models.parallel.experts import planned_experts
from async_rlhf.placement.groups import arrange, smallest_actor
from async_rlhf.placement.parallelism import check_expert_ranks


def check_expert_split(models: Mapping[str, ModelFiles], config: Config) -> None:
    """Raise OptionsError unless some of these roles' models are mixtures, and all of those can be split."""
    size = config.ds.expert_parallel_size
    ranks = {role: group.size for group in arrange(config, smallest_actor(config)) for role in group.roles}
    mixtures = {role: model for role, files in models.items() if _is_mixture(model := _empty_model(files))}
    if not mixtures:
        raise OptionsError(
            f"--ds.expert_parallel_size {size} has nothing to split, since no model of this run is a mixture of "
            "experts. Leave it out: every model is sharded over all ranks without it."
        )
    for role, model in mixtures.items():
        files, counts = models[role], {len(next(experts.parameters())) for experts in planned_experts(model)}
        if not counts:
            raise files.refuse(
                f"is a {files.settings.model_type} model, whose experts transformers has no plan to send tokens to. "
                "Leave out --ds.expert_parallel_size: the model is sharded over all ranks without it."
            )
        if uneven := [count for count in counts if count % size]:
            raise files.refuse(
                f"has {min(uneven)} experts a layer. Choose a --ds.expert_parallel_size that divides that."
            )
        check_expert_ranks(config, role, ranks[role])


def _empty_model(files: ModelFiles) -> PreTrainedModel:
    auto = AutoModel if type(files.settings) in MODEL_MAPPING else AutoModelForCausalLM
    with quietly(), torch.device("meta"):
        return auto.from_config(deepcopy(files.settings), attn_implementation="eager", experts_implementation="eager")


def _is_mixture(model: PreTrainedModel) -> bool:
    return any("experts" in name for name, _ in model.named_modules())
