"""A split of experts that cannot work is refused before any worker starts."""

import pytest

from async_rlhf.errors import OptionsError
from async_rlhf.models.io.checks import check_models
from testkit import architectures
from tests.models.support import GRPO, make_config, save_value_model

HALVES = {"ds.expert_parallel_size": 2}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {}, r"no model of this run is a mixture of experts. Leave it out"),
        ("moe", {"ds.expert_parallel_size": 3}, r"has 4 experts a layer. Choose a --ds.expert_parallel_size"),
        ("moe", {"actor.num_gpus_per_node": 3}, r"2 must divide the actor's size of 3.*a multiple of 2 devices"),
        ("moe", {"actor.num_gpus_per_node": 2, "ref.num_gpus_per_node": 1}, r"the ref's size of 1"),
        ("moe", {"actor.num_gpus_per_node": 2, "ds.tensor_parallel_size": 2}, r"x --ds.tensor_parallel_size 2 must"),
        ("moe", {"ds.load_in_4bit": True, "ds.lora.rank": 4}, r"cannot split the experts of --ds.load_in_4bit"),
        ("moe", {"cluster.address": "inline"}, r"one device, which rules out --ds.expert_parallel_size 2"),
    ],
)
def test_refusals(model_of, kind, options, message):
    with pytest.raises(OptionsError, match=message):
        check_models(make_config(model_of(kind), HALVES | options))


def test_a_mixture_without_a_plan_is_refused(tmp_path):
    with pytest.raises(OptionsError, match=r"llama4 model, whose experts .* Leave out --ds.expert_parallel_size"):
        check_models(make_config(architectures.save(tmp_path, "llama4"), HALVES))


@pytest.mark.parametrize(("actor", "reward", "dense"), [("moe", "llama", "reward"), ("llama", "moe", "actor")])
def test_a_dense_role_may_have_any_size(model_of, tmp_path, actor, reward, dense):
    sizes = {"actor.num_gpus_per_node": 2, "reward.num_gpus_per_node": 2, f"{dense}.num_gpus_per_node": 1}
    options = HALVES | GRPO | sizes | {"reward.model_name_or_path": save_value_model(tmp_path, reward)[0]}
    config = make_config(model_of(actor), options)
    assert check_models(config).vocabulary_size == 64
    with pytest.raises(OptionsError, match="size of 3"):
        check_models(config.updated({f"{'actor' if dense == 'reward' else 'reward'}.num_gpus_per_node": 3}))
