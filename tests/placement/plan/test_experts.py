"""The plan for a mixture of experts. test_simulated_peaks.py holds its sizes to the real code's."""

import pytest

from async_rlhf.placement.layout import Machine, plan_layout
from async_rlhf.placement.plan import check_known_experts, describe, host
from async_rlhf.placement.plan.finding import role_shapes
from async_rlhf.placement.plan.memory import GIB, MemoryModel
from testkit.model_sizes import LLAMA_8B, QWEN3_30B
from tests.config.helpers import GPU_80_GB, model_folder, parse

NODE = Machine((8,), cores=64, gpu_memory=GPU_80_GB)
GRPO = "--algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 8 --algo.kl.init_coef 0 "
GRPO += "--train.colocate_all --ds.enable_sleep --actor.num_gpus_per_node 8 --vllm.tensor_parallel_size 4 "
GRPO += "--actor.gradient_checkpointing_enable --data.max_len 4096 --train.max_tokens_per_gpu 4096"
SUGGESTION = "With --ds.expert_parallel_size"


@pytest.fixture
def configured(tmp_path):
    def configure(flags="", sizes=QWEN3_30B):
        return parse(f"{GRPO} --actor.model_name_or_path {model_folder(tmp_path, sizes)} {flags}")

    return configure


def plan(config, machine=NODE):
    return " ".join(describe(config, plan_layout(config, machine), machine, None).split())


def memory(config):
    return MemoryModel(config, plan_layout(config, NODE), role_shapes(config), GPU_80_GB)


def test_the_split_is_shown_and_lowers_the_peak_but_not_what_is_stored(configured):
    whole, split = configured(), configured("--ds.expert_parallel_size 8")
    assert "For the actor, each layer's experts are split over 8 devices" in plan(split)
    assert SUGGESTION not in plan(split) and "experts are split" not in plan(whole)
    [[before], [after]] = (model.models(model.layout.groups[0]) for model in map(memory, (whole, split)))
    assert after.update() < before.update() - 2 * GIB
    assert (after.weights, after.checkpoint) == (before.weights, before.checkpoint)


@pytest.mark.parametrize(
    ("flags", "changes", "size"),
    [
        ("", {}, 8),
        ("--actor.num_nodes 2", {}, 8),
        ("--ds.tensor_parallel_size 2", {}, 4),
        ("", {"num_experts": 60, "num_experts_per_tok": 4}, 4),
        ("--train.max_tokens_per_gpu 32768", {}, None),  # the tokens outweigh the experts
        ("--ds.lora.rank 8 --ds.load_in_4bit", {}, None),
        ("", LLAMA_8B, None),
    ],
)
def test_a_split_is_suggested_where_it_can_be_had_and_halves_the_bytes(configured, flags, changes, size):
    text = plan(configured(flags, QWEN3_30B | changes), Machine((8, 8), cores=64, gpu_memory=GPU_80_GB))
    assert f"{SUGGESTION} {size}, the tokens would travel" in text if size else SUGGESTION not in text


def test_a_split_is_a_way_out_for_an_update_that_does_not_fit(configured):
    smaller = Machine((8,), cores=64, gpu_memory=70 * GIB)
    assert "It should fit with --ds.expert_parallel_size 8, at" in plan(configured(), smaller)


def test_the_samples_experts_count_in_host_memory(configured):
    with_replay, without = (host.node_needs(memory(configured(f)), NODE) for f in ("", "--actor.no_routing_replay"))
    step = configured().kind.samples_per_step * 4096 * 48 * 8
    assert with_replay == without | {host.ROUTING: 3 * step}


def test_the_split_is_shown_and_not_refused_where_a_config_is_not_at_hand(configured):
    unknown = configured("--ds.expert_parallel_size 8 --actor.model_name_or_path nobody/nothing")
    assert "For the actor, each layer's experts are split over 8 devices, if the model is a mixture" in plan(unknown)
    assert "the run will refuse a mixture there" in plan(unknown.updated({"ds.expert_parallel_size": 3}))
    assert "experts" not in plan(unknown.updated({"ds.expert_parallel_size": 1}))
    dense = configured("--ds.expert_parallel_size 8", LLAMA_8B)
    check_known_experts(dense.updated({"reward.model_name_or_path": "nobody/nothing", "reward.remote_url": None}))
