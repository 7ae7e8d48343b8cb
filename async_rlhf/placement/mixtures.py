"""Checks that --ds.expert_parallel_size can split the experts of a run's models. A run and a dry run both ask here."""

from collections.abc import Mapping
from typing import NamedTuple

from async_rlhf.errors import OptionsError
from async_rlhf.options.tree import Options
from async_rlhf.placement.groups import ENGINE_ROLES, arrange, smallest_actor
from async_rlhf.placement.parallelism import check_expert_ranks


class Mixture(NamedTuple):
    """What decides whether a model's experts can be split."""

    kind: str  # transformers' model type
    counts: frozenset[int]  # how many experts its layers have. Empty if transformers has no plan to split them


def check_expert_split(config: Options, models: Mapping[str, Mixture | None]) -> None:
    """Raise OptionsError unless some of the roles' models are mixtures, and all of those can be split.

    `models` has None for a dense model, and lacks the roles whose models are not known.
    """
    if (size := config.ds.expert_parallel_size) == 1:
        return
    groups = arrange(config, smallest_actor(config))
    ranks = {role: group.size for group in groups for role in group.roles if role not in ENGINE_ROLES}
    mixtures = {role: mixture for role, mixture in models.items() if mixture and role in ranks}
    if not mixtures and ranks.keys() <= models.keys():
        raise OptionsError(
            f"--ds.expert_parallel_size {size} has nothing to split, since no model of this run is a mixture of "
            "experts. Leave it out: every model is sharded over all ranks without it."
        )
    for role, mixture in mixtures.items():
        section = config.model_section(role)
        model = f"--{section}.model_name_or_path: {getattr(config, section).model_name_or_path!r}"
        if not mixture.counts:
            raise OptionsError(
                f"{model} is a {mixture.kind} model, whose experts transformers has no plan to send tokens to. "
                "Leave out --ds.expert_parallel_size: the model is sharded over all ranks without it."
            )
        if uneven := [count for count in mixture.counts if count % size]:
            raise OptionsError(
                f"{model} has {min(uneven)} experts a layer. Choose a --ds.expert_parallel_size that divides that."
            )
        check_expert_ranks(config, role, ranks[role])
