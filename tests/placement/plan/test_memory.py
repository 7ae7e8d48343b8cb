"""The plan's estimate by itself. test_simulated_peaks.py holds it against the real roles."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from async_rlhf.config.recipes import recipe_text
from async_rlhf.placement.layout import Machine, plan_layout
from async_rlhf.placement.plan import activations, cautions, describe, host, roles
from async_rlhf.placement.plan.finding import find_shape, role_shapes
from async_rlhf.placement.plan.memory import GIB, MARGIN, MemoryModel
from testkit import architectures
from testkit.fake_cuda.models import MODELS, RECIPES
from testkit.model_sizes import LLAMA_8B
from tests.config.helpers import GPU_80_GB, model_folder, parse

NODE = Machine((8,), cores=64, gpu_memory=GPU_80_GB, memory=2048 * GIB)
LAPTOP = Machine((), cores=4, memory=16 * GIB)
FACTORS = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
GRPO = "--algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 8 --actor.gradient_checkpointing_enable"


@pytest.fixture
def using(tmp_path):
    """`using("Llama-3-8B")` are the flags of a GRPO run of that model."""
    return lambda name: f"{GRPO} --actor.model_name_or_path {model_folder(tmp_path / name, MODELS[name])}"


@pytest.fixture
def shape_of(tmp_path):
    return lambda sizes: find_shape(model_folder(tmp_path / "measured", sizes))


def estimate(flags, machine=NODE):
    config = parse(flags)
    return MemoryModel(config, plan_layout(config, machine), role_shapes(config), machine.gpu_memory)


def lease(flags, work, machine=NODE):
    model = estimate(flags, machine)
    return next(lease for lease in model.leases(model.layout.groups[0]) if lease.work == work).bytes


def plan(flags, machine=NODE):
    config = parse(flags)
    return " ".join(describe(config, plan_layout(config, machine), machine, 4096).split())


def needs(flags, machine=NODE):
    return host.node_needs(estimate(flags, machine), machine)


@pytest.mark.parametrize("kind", architectures.ARCHITECTURES)
def test_parameters_of_each_architecture_are_counted_from_its_saved_config(shape_of, kind):
    import torch
    import transformers

    settings = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(architectures.ARCHITECTURES[kind])))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings.get_text_config())
    shape = shape_of(json.loads(settings.to_json_string()))
    assert (
        shape.text_parameters == model.num_parameters() - (kind == "mistral3") * 64 * 128
    )  # whose wrapper ties the head
    assert bool(shape.tower_parameters) == ("vision_config" in architectures.ARCHITECTURES[kind])


@pytest.mark.parametrize(
    ("name", "billions"), [("Qwen3-30B-A3B", 30.5), ("gpt-oss-20b", 20.9), ("Moonlight-16B-A3B", 16.0)]
)
def test_published_sizes(shape_of, name, billions):
    assert shape_of(MODELS[name]).parameters == pytest.approx(billions * 1e9, rel=0.005)


JAMBA = {"model_type": "jamba", "vocab_size": 65536, "hidden_size": 4096, "intermediate_size": 14336}
JAMBA |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "attn_layer_period": 8}
JAMBA |= {"attn_layer_offset": 4, "num_experts": 16, "expert_layer_period": 2, "expert_layer_offset": 1}
ERNIE = {"model_type": "ernie4_5_moe", "vocab_size": 103424, "hidden_size": 2560, "intermediate_size": 12288}
ERNIE |= {"num_hidden_layers": 28, "num_attention_heads": 20, "num_key_value_heads": 4, "moe_num_experts": 64}
ERNIE |= {"moe_k": 6, "moe_intermediate_size": 1536, "moe_num_shared_experts": 2, "moe_layer_start_index": 1}


def test_experts_are_found_whatever_the_config_calls_them(shape_of):
    shape = shape_of(ERNIE)
    assert shape.parameters == pytest.approx(21.8e9, rel=0.005)
    sizes = [(block.experts, block.routes, block.expert_width, block.inner_width) for block in shape.blocks]
    assert sizes == [(0, 0, 0, 12288)] + [(64, 6, 1536, 2 * 1536)] * 27


def test_each_layer_of_a_hybrid_model_has_its_own_sizes(shape_of):
    shape = shape_of(JAMBA)
    assert shape.parameters == pytest.approx(51.6e9, rel=0.005)
    assert [block.experts for block in shape.blocks] == [0, 16] * 16
    mixers = [(block.cache_width, block.recurrent_width) for block in shape.blocks]
    assert mixers == ([(0, 8192)] * 4 + [(2 * 8 * 128, 0)] + [(0, 8192)] * 3) * 4


@pytest.mark.parametrize("kind", ["llama", "its_own"])
def test_a_models_own_code_is_never_run(tmp_path, kind):
    classes = {"AutoConfig": "own.Settings", "AutoModel": "own.Model", "AutoModelForCausalLM": "own.Model"}
    sizes = LLAMA_8B | {"model_type": kind, "auto_map": classes, "num_hidden_layers": 1}
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert bool(find_shape(model_folder(tmp_path, sizes))) == (kind == "llama")
    assert not (tmp_path / "ran").exists()


def test_a_multimodal_config_may_leave_out_its_text_models_defaults(shape_of):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    shape = shape_of({"model_type": "gemma3", "text_config": text, "vision_config": tower})
    assert shape.parameters == pytest.approx(4.3e9, rel=0.005)


def test_an_adapter_has_the_shape_of_its_base(shape_of, tmp_path):
    def adapter(name, base):
        (tmp_path / name).mkdir()
        Path(tmp_path, name, "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
        return str(tmp_path / name)

    base = model_folder(tmp_path / "base", LLAMA_8B)
    assert find_shape(adapter("second", adapter("first", base))) == shape_of(LLAMA_8B)
    assert find_shape(adapter("loop", tmp_path / "loop")) is None


def test_the_constants_are_those_of_the_models():
    import torch

    from async_rlhf.models.compute import head, pack, recurrence
    from async_rlhf.models.device import Device

    slices = [Device(torch.device(kind), torch.float32).logit_slice for kind in ("cuda", "cpu")]
    assert slices == [roles.GPU_LOGIT_SLICE, roles.CPU_LOGIT_SLICE]
    assert (head.KEPT_LOGITS, pack.MAX_EXPANSION) == (roles.KEPT_LOGITS, roles.MAX_EXPANSION)
    assert recurrence.MAX_KEPT == activations.MAX_KEPT


def test_the_sync_holds_the_actor_and_the_engines_weights(using):
    flags = f"{using('Qwen3-30B-A3B')} --algo.kl.init_coef 0 --train.max_tokens_per_gpu 2048"
    weights = 30.5e9
    assert lease(flags, "sync") > 12 * weights / 8 + 2 * weights
    assert lease(flags, "sync") - lease(f"{flags} --ds.enable_sleep", "sync") == pytest.approx(weights, rel=0.03)
    text = plan(f"{flags} --vllm.gpu_memory_utilization 0.8 --ds.enable_sleep")
    assert "in the weight sync" in text
    assert re.search(r"The weight sync will probably not fit.* a higher --vllm.tensor_parallel_size", text)
    assert "Warnings" not in plan(f"{flags} --vllm.tensor_parallel_size 2 --ds.enable_sleep")


def test_an_engine_of_its_own_needs_room_for_the_buckets(using):
    flags = f"{using('Llama-3-8B')} --train.async_enable --train.colocate_all --vllm.gpu_memory_utilization"
    assert "Warnings" not in plan(f"{flags} 0.9 --ds.adam_offload")
    assert re.search("weight sync will probably not fit.* a lower --vllm.gpu_memory_util", plan(f"{flags} 0.98"))


def test_a_split_is_proposed_for_a_sample_that_will_not_fit(tmp_path):
    folder = model_folder(tmp_path / "long", LLAMA_8B)
    flags = f"{GRPO} --actor.model_name_or_path {folder} --data.max_len 128000 --ds.enable_sleep"
    proposed = re.search(r"The actor will probably not fit.* It should fit with (.*?), at about", plan(flags))[1]
    assert "--ds.ring_attn_size" in proposed
    text = plan(f"{flags} {proposed}")
    assert "Warnings" not in text and re.search(r"For the actor and ref, each sample's tokens are split over \d", text)


def test_the_proposed_split_divides_the_devices(tmp_path):
    folder = model_folder(tmp_path / "long", LLAMA_8B)
    flags = f"{GRPO} --actor.model_name_or_path {folder} --data.max_len 128000 --ds.enable_sleep"
    assert "--ds.ring_attn_size 7" in plan(f"{flags} --actor.num_gpus_per_node 7")
    assert "--ds.ring_attn_size" not in plan(f"{flags} --actor.num_gpus_per_node 1")


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "falcon"},
        {"model_type": "phimoe"},
        {"original_max_position_embeddings": 4096, "rope_scaling": {"type": "longrope", **FACTORS}},
        {"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 4096, **FACTORS}},
    ],
    ids=["falcon", "phimoe", "rope_scaling", "rope_parameters"],
)
def test_no_split_is_counted_on_for_a_model_that_is_not_packed(tmp_path, changes):
    flags = f"{GRPO} --actor.model_name_or_path {model_folder(tmp_path, LLAMA_8B | changes)} --ds.ring_attn_size 4"
    assert "cannot be packed" in plan(f"{flags} --data.max_len 4097")
    assert ("cannot be packed" in plan(f"{flags} --data.max_len 4096")) == ("model_type" in changes)


def test_devices_are_chosen_so_that_the_split_divides_them(using):
    six = replace(NODE, gpus_per_node=(6,))
    assert "split over 4 devices" in plan(f"{using('Llama-3-8B')} --ds.ring_attn_size 4", six)
    text = plan(f"{using('Llama-3-8B')} --ds.ring_attn_size 4 --actor.num_gpus_per_node 6", six)
    assert "split over 2 only" in text and "a multiple of 4" in text


def test_a_trained_tower_takes_more_than_a_frozen_one_and_that_more_than_text(tmp_path):
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "spatial_merge_size": 2}
    language = MODELS["Qwen2.5-7B"] | {"model_type": "qwen2_5_vl_text"}
    folder = model_folder(
        tmp_path / "seeing", {"model_type": "qwen2_5_vl", "text_config": language, "vision_config": tower}
    )
    text = f"{GRPO} --actor.model_name_or_path {folder}"
    images = f"{text} --data.max_images_per_prompt 1"
    assert lease(images, "update") - 5 * GIB > lease(f"{images} --actor.freeze_visual_encoder", "update")
    assert lease(f"{images} --actor.freeze_visual_encoder", "update") > lease(text, "update")
    assert "with a trained tower" in plan(images)


def test_attention_is_quadratic_only_without_a_fused_kernel(using):
    def growth(name):
        flags = f"{using(name)} --train.micro_batch_size 1 --data.max_len"
        short, long, longer = (lease(f"{flags} {length}", "update") for length in (8192, 12288, 16384))
        return (longer - long) / (long - short)

    assert growth("gpt-oss-20b") == pytest.approx(1, abs=0.01)
    assert growth("Gemma-2-9B") > 1.3
    assert growth("Llama-3-8B") == pytest.approx(1, abs=0.01)


def test_an_agents_episode_may_fill_the_token_budget_with_its_sequences(using):
    flags = f"{using('Llama-3-8B')} --data.max_len 1024"
    one, full = f"{flags} --train.micro_batch_size 1", lease(flags, "update")
    assert lease(one, "update") < lease(f"{one} --train.agent_func_path agent.py", "update") == full


def test_latent_and_recurrent_layers_need_little_cache(shape_of):
    latent, hybrid = (shape_of(MODELS[name]).blocks for name in ("Moonlight-16B-A3B", "Qwen3.5-9B"))
    assert {block.cache_width for block in latent} == {512 + 64}
    assert [block.cache_width for block in hybrid[:4]] == [0, 0, 0, 2 * 4 * 256]


def test_bf16_on_a_cpu_halves_a_frozen_model_and_gives_the_engine_a_copy(using):
    wide, narrow = (estimate(f"{using('Llama-3-8B')} --cluster.cpu_dtype {kind}", LAPTOP) for kind in ("fp32", "bf16"))
    [group] = wide.layout.groups
    (wide_actor, wide_ref), (actor, ref) = wide.models(group), narrow.models(group)
    assert (actor.weights, 2 * ref.weights) == (wide_actor.weights, wide_ref.weights)
    assert (wide.engine_weights(group), narrow.engine_weights(group)) == (0, ref.weights)


def test_host_memory_by_cause(using):
    flags, weights = using("Llama-3-8B"), 8.03e9
    assert set(needs(flags)) == {host.WORKERS, host.ENGINES, host.LOADING}
    found = needs(f"{flags} --ds.enable_sleep --ckpt.save_steps 5 --vllm.tensor_parallel_size 2")
    assert found[host.WAITING] == pytest.approx(MARGIN * (12 + 2) * weights, rel=1e-3)
    assert found[host.CHECKPOINT] == pytest.approx(MARGIN * 12 * weights, rel=1e-3)
    assert found[host.ENGINES] == pytest.approx(4 * 2 * weights, rel=1e-3)
    assert needs(f"{flags} --ds.adam_offload")[host.OPTIMIZER] == pytest.approx(MARGIN * 8 * weights, rel=1e-3)
    two = replace(NODE, gpus_per_node=(8, 8))
    assert needs(f"{flags} --ds.enable_sleep", two)[host.WAITING] == pytest.approx(MARGIN * 7 * weights, rel=1e-3)


def test_too_little_host_memory_is_a_warning_with_its_causes_and_remedies(using):
    flags = f"{using('Llama-3-8B')} --ds.enable_sleep --ckpt.save_steps 5"
    small = replace(NODE, memory=300 * GIB)
    assert "Warnings" not in plan(flags)
    warning = plan(flags, small).partition("Host memory will probably run out")[2]
    assert "120 GiB for sleeping engines" in warning
    assert "a higher --vllm.tensor_parallel_size" in warning
    assert "adam_offload" not in warning
    assert "Warnings" not in plan(f"{flags} --vllm.tensor_parallel_size 8", small)


def test_advice_that_moves_the_trouble_to_the_host_says_so(using):
    flags = f"{using('Llama-3-8B')} --actor.num_gpus_per_node 2 --train.colocate_all"
    assert "But a node" not in plan(flags)
    assert re.search("It should fit with .*But a node would then need", plan(flags, replace(NODE, memory=80 * GIB)))


def test_cpu_workers_count_against_their_own_node(using):
    flags = f"{using('Llama-3-8B')} --train.colocate_all --train.max_tokens_per_gpu 1024"
    one, four = (f"{flags} --actor.num_nodes {nodes} --actor.num_gpus_per_node {4 // nodes}" for nodes in (1, 4))
    machine = replace(LAPTOP, memory=160 * GIB)
    assert "will probably not fit" in plan(one, machine)
    assert "will probably not fit" not in plan(four, machine)


@pytest.mark.parametrize(
    ("changes", "unknown"),
    [({"gpu_memory": None}, "the GPUs"), ({"memory": None}, "the nodes")],
)
def test_the_plan_says_what_it_could_not_check(using, changes, unknown):
    config, machine = parse(using("Llama-3-8B")), replace(NODE, **changes)
    assert not cautions(config, plan_layout(config, NODE), NODE, 4096)
    [caution] = cautions(config, plan_layout(config, machine), machine, 4096)
    assert f"The memory of {unknown} is not known" in caution
    assert caution in plan(using("Llama-3-8B"), machine)


def test_the_plan_names_a_model_whose_size_is_unknown(using):
    assert "The size of judge is not known" in plan(f"{using('Llama-3-8B')} --reward.model_name_or_path judge")


@pytest.mark.parametrize(("name", "case"), RECIPES.items())
def test_a_recipe_fits_its_gpus_and_states_its_host_memory(name, case, tmp_path):
    config = case.config(tmp_path)
    layout = plan_layout(config, case.machine)
    assert not cautions(config, layout, case.machine, 10_000)
    needed = sum(host.node_needs(MemoryModel(config, layout, role_shapes(config), None), case.machine).values())
    stated = re.search(r"(\d+) GB (of host memory )?at a checkpoint", recipe_text(name).replace("\n# ", " "))[1]
    assert int(stated) * 1e9 == pytest.approx(needed, rel=0.1)
