"""A split of experts that cannot work is refused before any worker starts, and by a dry run."""

import pytest

from async_rlhf.cli import train
from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.models.io.checks import check_models
from async_rlhf.placement.plan import check_known_experts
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


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", "2"),
        ("moe", "3"),
        ("moe", "2 --actor.num_gpus_per_node 1 --train.colocate_all"),
        ("moe", "2 --actor.num_gpus_per_node 3"),
    ],
)
def test_a_dry_run_refuses_in_the_run_s_words(model_of, tmp_path, kind, flags):
    (rows := tmp_path / "rows.jsonl").write_text('{"input": "a"}\n' * 8)
    (reward := tmp_path / "reward.py").write_text("def reward(sample):\n    return 0\n")
    argv = f"--actor.model_name_or_path {model_of(kind)} --data.prompt_dataset {rows} --reward.remote_url {reward}"
    argv = f"{argv} --ckpt.output_dir {tmp_path}/run --cluster.device cpu --ds.expert_parallel_size {flags}".split()
    with pytest.raises(OptionsError, match="expert_parallel_size") as real:
        check_models(Config.from_args(argv))
    with pytest.raises(OptionsError) as dry:
        train.main([*argv, "--dry-run"])
    assert str(dry.value) == str(real.value)


@pytest.mark.parametrize("check", [check_models, check_known_experts])
def test_a_mixture_without_a_plan_is_refused(tmp_path, check):
    with pytest.raises(OptionsError, match=r"llama4 model, whose experts .* Leave out --ds.expert_parallel_size"):
        check(make_config(architectures.save(tmp_path, "llama4"), HALVES))


@pytest.mark.parametrize(("actor", "reward", "dense"), [("moe", "llama", "reward"), ("llama", "moe", "actor")])
def test_a_dense_role_may_have_any_size(model_of, tmp_path, actor, reward, dense):
    sizes = {"actor.num_gpus_per_node": 2, "reward.num_gpus_per_node": 2, f"{dense}.num_gpus_per_node": 1}
    options = HALVES | GRPO | sizes | {"reward.model_name_or_path": save_value_model(tmp_path, reward)[0]}
    config = make_config(model_of(actor), options)
    assert check_models(config).vocabulary_size == 64
    check_known_experts(config)
    with pytest.raises(OptionsError, match="size of 3"):
        check_models(config.updated({f"{'actor' if dense == 'reward' else 'reward'}.num_gpus_per_node": 3}))
