import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from async_rlhf.config import Config
from async_rlhf.errors import OptionsError
from async_rlhf.options.roles import ActorOptions
from async_rlhf.options.tree import OPTIONS
from tests.config.helpers import parse


def refusal(flags):
    with pytest.raises(OptionsError) as caught:
        parse(flags)
    return str(caught.value)


def test_flags_dicts_and_sections_give_one_config():
    config = parse("--actor.adam.lr=1e-5 --critic.adam.eps 1e-6 --data.no_shuffle --dry-run")
    rest = {"critic": {"adam.eps": 1e-6}, "data": {"no_shuffle": True}}
    assert config == Config(actor={"model_name_or_path": Path("policy"), "adam": {"lr": 1e-5}}, **rest)
    assert config == Config(actor=ActorOptions(model_name_or_path="policy", adam={"lr": 1e-5}), **rest)
    assert (config.actor.adam.lr, config.critic.adam.lr) == (1e-5, 9e-6)


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--reward.clip_range -1e-1 inf", "reward.clip_range", (-0.1, math.inf)),
        ("--reward.clip_range=-5,5", "reward.clip_range", (-5, 5)),
        ("--reward.stop_properly_penalty_coef -5e-1", "reward.stop_properly_penalty_coef", -0.5),
        ("--algo.advantage.is_correction_threshold 5e-3", "algo.advantage.is_correction_threshold", (0, 0.005)),
        ("--data.max_samples 1e5", "data.max_samples", 100_000),
        ("--train.seed 1 --train.seed 2", "train.seed", 2),
        ("--data.input_template '--- {} a=b'", "data.input_template", "--- {} a=b"),
        ("--data.delimiter tab", "data.delimiter", "\t"),
        ("--ds.lora.target_modules all-linear", "ds.lora.target_modules", "all-linear"),
        ("--ds.lora.target_modules q_proj", "ds.lora.target_modules", ("q_proj",)),
        ("--ds.lora.target_modules q_proj,k_proj v_proj", "ds.lora.target_modules", ("q_proj", "k_proj", "v_proj")),
        ("--reward.weights file=1 math=-0.5", "reward.weights", {"file": 1, "math": -0.5}),
        ("--actor.muon.no_nesterov", "actor.muon.nesterov", False),
        ("--logger.wandb.key ''", "logger.wandb.key", None),
        ("--ckpt.output_dir=~/run", "ckpt.output_dir", str(Path.home() / "run")),
    ],
)
def test_values(flags, name, value):
    assert OPTIONS[name].value(parse(flags)) == value


def test_derived_properties():
    config = parse()
    assert (config.staleness, config.has_critic, config.kl_in_reward, config.uses_lora) == (0, True, True, False)
    assert (config.actor.clip_range, config.checkpoint_dir) == ((0.2, 0.2), Path("ckpt/checkpoints"))
    assert parse("--actor.eps_clip_low_high 0.2 0.3").actor.clip_range == (0.2, 0.3)
    assert parse("--train.async_enable --train.async_queue_size 3").staleness == 3
    assert parse("--train.async_enable --train.async_queue_size 3 --train.max_staleness 0").staleness == 0
    reward = parse("--reward.remote_url 'a.py, https://judge/score.py,b.py'").reward
    assert (reward.files, reward.urls) == (("a.py", "b.py"), ("https://judge/score.py",))


@pytest.mark.parametrize("other", ["--reward.remote_url r.py", "--reward.checker math", "--train.agent_func_path a.py"])
def test_another_source_overrides_the_reward_model_unless_it_has_a_weight(other):
    assert parse("--reward.model_name_or_path judge").has_reward_model
    assert not parse(f"--reward.model_name_or_path judge {other}").has_reward_model
    assert parse(f"--reward.model_name_or_path judge {other} --reward.weights model=1").has_reward_model


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("actor.adam.lrr", "actor.adam.lr"),
        ("actor.lr", "actor.adam.lr"),
        ("critic.learning_rate", "critic.adam.lr"),
        ("train.max-steps", "train.max_steps"),
        ("rollout.max_new", "rollout.max_new_tokens"),
        ("train.temperature", "rollout.temperature"),
        ("dryrun", "dry-run"),
        ("dry_run", "dry-run"),
        ("pretrain", "actor.model_name_or_path"),
        ("actor_num_nodes", "actor.num_nodes"),
        ("zero_stage", "ds.zero_stage"),
        ("advantage_estimator", "algo.advantage.estimator"),
        ("gradient_checkpointing", "actor.gradient_checkpointing_enable"),
        ("ckpt.max_ckpt_num", "ckpt.max_num"),
    ],
)
def test_a_misspelt_flag_gets_a_suggestion(typed, meant):
    message = refusal(f"--{typed} 1")
    assert message.startswith(f"Unknown option --{typed}. Did you mean ")
    assert f"--{meant}" in message.partition("Did you mean")[2]


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(OptionsError, match=r"Unknown option rolout\. Did you mean rollout\?"):
        Config(actor={"model_name_or_path": "policy"}, rolout={"batch_size": 1})
    with pytest.raises(OptionsError, match=r"Did you mean train\.seed\?"):
        parse().updated({"train.sead": 1})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train.batch_size 0", "--train.batch_size must be at least 1, not '0'."),
        ("--train.batch_size 1.5", "--train.batch_size must be a whole number, not '1.5'."),
        ("--actor.adam.lr nan", "--actor.adam.lr must be a finite number, not 'nan'."),
        ("--reward.clip_range nan 1", "--reward.clip_range must be a number, not 'nan 1'."),
        ("--reward.clip_range 1 -1", "--reward.clip_range must be LOW HIGH, with LOW below HIGH, not '1 -1'."),
        ("--actor.adam.betas 0.9", "--actor.adam.betas takes two numbers, not '0.9'."),
        ("--actor.dual_clip 1", "--actor.dual_clip must be above 1, not '1'."),
        ("--ckpt.save_steps 0", "--ckpt.save_steps must be at least 1, or -1 for never, not '0'."),
        ("--data.no_shuffle maybe", "--data.no_shuffle must be true or false, not 'maybe'."),
        ("--actor.optim Muon", "--actor.optim must be one of adam, muon, not 'Muon'. Did you mean muon?"),
        ("--train.seed", "--train.seed needs a value."),
        ("-train.seed 1", "An option starts with two plain dashes: --train.seed."),
    ],
)
def test_a_bad_value_gets_one_plain_sentence(flags, message):
    assert refusal(flags) == message


def test_no_number_may_be_nan_or_a_bool():
    for name, option in OPTIONS.items():
        for value in (math.nan, True) if option.type in (int, float) else ():
            with pytest.raises(OptionsError, match=name):
                Config(actor={"model_name_or_path": "policy"}, **{name: value})


def test_the_model_is_required():
    with pytest.raises(OptionsError, match=r"--actor\.model_name_or_path is required"):
        Config()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        *((f"--algo.advantage.estimator {name}", "n_samples_per_prompt") for name in ("rloo", "group_norm", "dr_grpo")),
        ("--algo.advantage.estimator reinforce_baseline", "n_samples_per_prompt"),
        ("--algo.advantage.estimator flash_reinforce --rollout.batch_size 1", "rollout.batch_size"),
        ("--algo.dynamic_filtering_enable", "n_samples_per_prompt"),
        ("--rollout.temperature 0", "rollout.temperature"),
        ("--rollout.temperature 0.000001", "rollout.temperature"),
        ("--rollout.max_new_tokens 2048", "data.max_len"),
        ("--train.partial_rollout_enable", "async_enable"),
        ("--train.max_staleness 2", "async_enable"),
        ("--data.input_template 'Question: {question}'", "input_template"),
        ("--data.prompt_dataset a,b --data.prompt_probs 1", "prompt_probs"),
        ("--data.prompt_dataset a,b --data.prompt_probs 1,nan", "prompt_probs"),
        ("--data.encoding klingon", "data.encoding"),
        ("--actor.lr_scheduler cosin", "Did you mean cosine"),
        ("--algo.advantage.is_correction_level seq --algo.advantage.is_correction_mode clip", "level token"),
        ("--algo.advantage.is_correction_level seq --algo.advantage.is_correction_gating tv", "threshold"),
        ("--reward.remote_url localhost:5000/score", "remote_url"),
        ("--reward.remote_url http://localhost:port", "remote_url"),
        ("--reward.class_label POSITIVE", "reward.model_name_or_path"),
        ("--reward.weights model=1", "reward.model_name_or_path"),
        ("--reward.weights math", "NAME=WEIGHT"),
        ("--reward.overlong_buffer_len 600 --rollout.max_new_tokens 512", "overlong_buffer_len"),
        ("--actor.num_gpus_per_node 3 --ds.tensor_parallel_size 2", "ds.tensor_parallel_size"),
        ("--actor.num_gpus_per_node 3 --vllm.tensor_parallel_size 2", "vllm.num_engines"),
        ("--actor.num_gpus_per_node 2 --ref.num_gpus_per_node 4 --train.colocate_actor_ref", "ref.num_gpus_per_node 4"),
        ("--actor.num_gpus_per_node 4 --vllm.num_engines 2 --train.colocate_all", "vllm.num_engines 2"),
        (
            "--actor.num_nodes 2 --actor.num_gpus_per_node 2 --vllm.tensor_parallel_size 4 --train.colocate_all",
            "one node",
        ),
        ("--rollout.engine transformers --vllm.tensor_parallel_size 2", "no tensor parallelism"),
        ("--cluster.address inline --actor.num_gpus_per_node 2", "actor.num_gpus_per_node 2"),
    ],
)
def test_an_impossible_combination_is_refused_by_name(flags, named):
    assert named in refusal(flags)


def test_greedy_evaluation_with_a_reward_model_is_fine():
    assert parse("--eval.temperature 0 --eval.dataset e.jsonl --reward.model_name_or_path judge").eval.temperature == 0


def test_to_dict_round_trips_through_strict_json_and_yaml(tmp_path):
    config = parse(
        "--reward.clip_range -1 inf --reward.weights math=2 --reward.checker math --data.label_key 007 --ds.zpg 1 "
        "--data.input_template 'See http://a/?q={}\n' --data.input_key null --ds.lora.target_modules q "
        "--data.delimiter tab"
    )
    assert Config(**json.loads(json.dumps(config.to_dict(), allow_nan=False))) == config
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config.to_dict()))
    assert Config.from_file(tmp_path / "run.yaml").to_dict() == config.to_dict()
    assert pickle.loads(pickle.dumps(config)) == config


SECRETS = (
    "--logger.wandb.key hunter2 --reward.remote_url 'https://me:hunter2@a/x,r.py,http://b/y?token=hunter2#hunter2'"
)


def test_secrets_are_kept_but_never_shown():
    config = parse(SECRETS).updated({"train.seed": 1})
    assert config.logger.wandb.key.get_secret_value() == "hunter2"
    assert config.reward.urls[0] == "https://me:hunter2@a/x"
    assert "hunter2" not in f"{config} {config!r} {config.reward!r} {config.to_dict()}"
    assert config.to_dict()["reward"]["remote_url"] == "https://***@a/x,r.py,http://b/y?***"


def test_a_saved_url_must_be_given_again(tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(parse(SECRETS).to_dict()))
    assert "Give the full URL with --reward.remote_url" in refusal(f"--config {tmp_path}/run.yaml")
    assert parse(f"--config {tmp_path}/run.yaml {SECRETS}") == parse(SECRETS)


@pytest.mark.parametrize(
    "flags",
    [
        "--logger.wandb.keys=hunter2",
        "--logger.wandb.key hunter2 hunter2",
        "--data.no_shuffle '--logger.wandb.key hunter2'",
        "--data.no_shuffle https://me:hunter2@a",
        "--reward.remote_url me:hunter2@a",
    ],
)
def test_errors_hold_no_secrets(flags):
    assert "hunter2" not in refusal(flags)


def test_a_dry_run_needs_no_heavy_import():
    code = """
import sys
from async_rlhf.placement import layout
from async_rlhf.placement.machine import local_machine
from async_rlhf.config import Config
from async_rlhf.cli import help
from async_rlhf.placement.plan import describe
config = Config(actor={"model_name_or_path": "nobody/nothing"})
assert not {"httpx", "huggingface_hub"} & set(sys.modules)
machine = local_machine(config)
describe(config, layout.plan_layout(config, machine), machine, None)
assert not {"torch", "transformers", "ray", "datasets", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("given", "name", "default"),
    [
        ({"ds.lora.rank": "8"}, "actor.adam.lr", 1e-5),
        ({"ds.lora.rank": 8}, "critic.adam.lr", 9e-5),
        ({"ds.lora.rank": 8, "algo.name": "dpo"}, "actor.adam.lr", 1e-4),
        ({"ds.lora.rank": 0, "algo.name": "sft"}, "actor.adam.lr", 5e-6),
        ({"algo.kl.use_loss": True}, "algo.kl.estimator", "k3"),
        ({"algo.kl.use_loss": True, "algo.kl.unbiased_gradient": True}, "algo.kl.estimator", "k1"),
        ({"live.enable": True}, "algo.kl.estimator", "k2"),
    ],
)
def test_a_default_suits_the_other_options(given, name, default):
    config = Config(actor={"model_name_or_path": "model"}).updated(given)
    assert (OPTIONS[name].value(config), OPTIONS[name].is_changed(config)) == (default, False)
