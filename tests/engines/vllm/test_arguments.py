"""What vLLM is started with: --vllm.engine_kwargs, and the environment."""

import os
import threading

import pytest
from packaging.version import Version

from async_rlhf import OptionsError, train
from async_rlhf.engines.vllm.environment import borrowed_environment, child_environment
from async_rlhf.engines.vllm.launch import engine_arguments
from testkit import runs
from testkit.pins import newest_allowed
from tests.engines.rig import make_config


def with_arguments(model, /, **arguments):
    return make_config(model, "vllm", **{"vllm.engine_kwargs": arguments, "vllm.enable_prefix_caching": False})


def test_further_arguments_reach_the_engine(tiny_model):
    given = {"kv_cache_dtype": "fp8", "enable_prefix_caching": False, "compilation_config": {"mode": 0}}
    assert engine_arguments(with_arguments(tiny_model(), **given), gpu=True, colocated=True).items() >= given.items()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf_token", "saved in run.yaml.*HF_TOKEN"),
        ("--HF-TOKEN", "saved in run.yaml"),
        ("quantization", "unquantised"),
        ("max_model_len", "--data.max_len"),
        ("pipeline_parallel_size", "--vllm.num_engines"),
        ("speculative_config", "must be an object"),
        ("spec_model", "Give it in speculative_config"),
        ("cpu_offload_gb", "every weight"),
        ("model_share_config", "from the actor"),
        ("kv-cache-dtype", "Write 'kv_cache_dtype'"),
    ],
)
def test_a_reserved_argument_is_refused_without_showing_its_value(name, message):
    with pytest.raises(OptionsError, match=message) as caught:
        with_arguments("gpt2", **{name: "hush"})
    assert "hush" not in str(caught.value)


def test_what_the_run_sets_itself_is_reserved_unless_it_is_harmless(tiny_model):
    def is_accepted(name):
        try:
            return with_arguments("gpt2", **{name: 1})
        except OptionsError:
            return False

    ours = {name for gpu in (False, True) for name in engine_arguments(make_config(tiny_model()), gpu, True)}
    harmless = {"enable_prefix_caching", "kv_cache_memory_bytes", "disable_log_stats", "use_tqdm_on_load"}
    assert set(filter(is_accepted, ours)) == harmless | {"scheduling_policy", "max_logprobs"}
    lowered = with_arguments(tiny_model(), max_logprobs=5)
    assert engine_arguments(lowered, gpu=False, colocated=False)["max_logprobs"] == 1025


def test_the_cache_cannot_be_both_on_and_off():
    with pytest.raises(OptionsError, match="Leave one out"):
        make_config("gpt2", "vllm", **{"vllm.engine_kwargs": {"enable_prefix_caching": False}})


@pytest.mark.vllm
async def test_a_misspelt_argument_stops_a_run_before_its_first_step(configure, tmp_path):
    config = configure({"rollout.engine": "vllm", "vllm.engine_kwargs": {"kv_cache_type": "fp8"}})
    with pytest.raises(OptionsError, match=r"no engine argument 'kv_cache_type'\. Did you mean 'kv_cache_dtype'"):
        await train(config, prompts=runs.prompts(4), reward=runs.letters)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_vllms_processes_get_no_expandable_segments(tiny_model, monkeypatch, name):
    monkeypatch.setenv(name, "expandable_segments : True, max_split_size_mb:64")
    environment = child_environment(make_config(tiny_model()), gpu=True)
    assert environment[name] == "expandable_segments:False, max_split_size_mb:64"


def test_all_that_a_start_writes_into_the_environment_is_undone_and_nothing_else(monkeypatch):
    for name in ("CHANGED", "REMOVED", "THE_HOSTS"):
        monkeypatch.setenv(name, "before")
    expected = os.environ | {"THE_HOSTS": "meanwhile"}
    with pytest.raises(RuntimeError), borrowed_environment({"OURS": "1"}):
        os.environ["CHANGED"] += os.environ["OURS"]
        os.environ.setdefault("ANY_LIBRARYS", "1")
        os.environ.pop("REMOVED")
        host = threading.Thread(target=os.environ.update, args=({"THE_HOSTS": "meanwhile"},))
        host.start()
        host.join()
        raise RuntimeError
    assert os.environ == expected


def test_the_check_of_the_pins_follows_the_extra_and_vllms_own_caps():
    releases = ["2.0", "1.9rc1", "1.8", "1.7", "1.0"]
    assert newest_allowed("a", releases, ["a<2; extra == 'vllm'", "a<1.5; extra == 'other'", "b<1"]) == Version("1.8")
    assert newest_allowed("a", releases, ["a>=1", "a<1.8"]) == Version("1.7")
