"""A user's own advantage and loss, in whole runs."""

import runpy
import sys
import threading

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from async_rlhf import Config, OptionsError, Trainer, train
from async_rlhf.algorithms.plugin import UserFunctions, load_plugin
from async_rlhf.cluster.user_code import PackedFunctions
from testkit import runs
from tests.algorithms.gradients import DESCENT, PROMPTS, assert_plain_gradient


@pytest.mark.slow
async def test_closures_give_the_plain_gradient_on_two_ray_ranks(configure, ray_address, tiny_model):
    other = tiny_model(seed=1)
    placement = {"cluster.address": ray_address, "actor.num_gpus_per_node": 2, "train.colocate_all": True}
    reference = {"ref.model_name_or_path": other, "algo.kl.init_coef": 1e-12}
    config = configure(DESCENT | placement | reference | {"algo.advantage.estimator": "gae"})
    scale, pull = 3.0, torch.tensor(0.3)

    def advantage(rewards):
        return scale * (rewards - np.median(rewards))

    def loss(actions):
        gap = actions.log_probs - actions.ref_log_probs
        return -actions.advantages * actions.log_probs + pull * actions.sample_mean(gap) * gap - 0.1 * actions.entropy

    result = await train(config, prompts=PROMPTS, reward=runs.letters, advantage=advantage, loss=loss)

    samples, frozen = runs.lines(config, "samples"), AutoModelForCausalLM.from_pretrained(other)

    def plain(sample, log_probs, entropy):
        relative = 3 * (sample["reward"] - np.median([s["reward"] for s in samples if s["row"] == sample["row"]]))
        gap = log_probs - runs.plain_log_probs(frozen, sample)[0].detach()
        return -relative * log_probs + 0.3 * gap.mean() * gap - 0.1 * entropy

    assert_plain_gradient(config, plain)
    assert "critic_loss" not in result.metrics
    assert {event["args"]["rank"] for event in runs.work(config) if event["name"] == "actor.train"} == {0, 1}


@pytest.mark.slow
async def test_a_plugin_and_the_module_beside_it_reach_a_worker_and_zero_advantages_still_train(
    configure, ray_address, tmp_path
):
    (tmp_path / "beside_the_plugin.py").write_text("def squared(values):\n    return values**2\n")
    (tmp_path / "plugin.py").write_text(
        "from beside_the_plugin import squared\n\ndef loss(actions):\n    return 0.1 * squared(actions.log_probs)\n"
    )
    options = {"algo.plugin": tmp_path / "plugin.py", "actor.loss_agg_mode": "seq-mean-token-mean"}
    config = configure(DESCENT | options | {"cluster.address": ray_address, "algo.kl.init_coef": 0})
    await train(config, prompts=PROMPTS, reward=lambda sample: 1.0)
    assert_plain_gradient(config, lambda sample, log_probs, entropy: 0.1 * log_probs**2, per_sample=True)


async def test_old_log_probs_are_those_before_the_steps_first_update(configure):
    seen = []

    def loss(actions):
        seen.append(
            [(actions.old_log_probs - other).abs().max() for other in (actions.log_probs, actions.sampling_log_probs)]
        )
        assert actions.ref_log_probs is None
        return -actions.log_probs

    config = configure({"train.max_epochs": 2, "algo.kl.init_coef": 0, "actor.adam.lr": 1e-2})
    await train(config, prompts=PROMPTS, reward=runs.letters, loss=loss)
    _, first, second = seen
    assert max(*first, second[1]) < 1e-5 < 1e-2 < second[0]


async def test_a_loss_may_change_what_it_is_given_in_place(configure):
    def loss(actions):
        for tensor in (actions.old_log_probs, actions.sampling_log_probs, actions.ref_log_probs, actions.advantages):
            tensor.zero_()
        return actions.log_probs**2 / 10

    config = configure(DESCENT | {"algo.kl.use_loss": True, "algo.kl.estimator": "k2"})
    result = await train(config, prompts=PROMPTS, reward=runs.letters, loss=loss)
    assert_plain_gradient(config, lambda sample, log_probs, entropy: log_probs**2 / 10)
    assert result.metrics["kl"] < 1e-6


async def test_a_loss_that_is_not_finite_is_named_before_any_rollout(configure, caplog):
    async with Trainer(configure(), prompts=PROMPTS, reward=len, loss=lambda a: a.advantages.log() * a.log_probs):
        assert "test_user_functions.py, line" in caplog.text and "is not finite" in caplog.text


def fails(values):
    return values.no_such_thing


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": fails}, r"(?s)test_user_functions.py\", line \d+, in fails.*values.no_such_thing.*AttributeError"),
        ({"advantage": fails}, r"(?s)line \d+, in fails.*It was given the rewards \[1.0,"),
        ({"loss": lambda actions: actions.log_probs.mean()}, r"test_user_functions.py, line \d+\).* shape \(\)"),
        ({"loss": lambda actions: actions.log_probs[:, None] * actions.advantages}, r"shape \(7, 7\)"),
        ({"loss": lambda actions: actions.log_probs - actions.ref_log_probs}, "--algo.kl.init_coef is 0"),
        ({"advantage": lambda rewards: rewards.mean()}, "a number for each of the rewards"),
        ({"advantage": lambda rewards: None}, "but gave None"),
        ({"advantage": lambda rewards: np.where(rewards.any(), rewards, np.nan)}, r"gave \[nan"),
        ({"advantage": lambda rewards, values: rewards}, "advantage= must be a function of one"),
        ({"loss": lambda actions: actions.log_probs.exp().clamp_(0.8, 1.2)}, r"line \d+\) fails in the backward pass"),
        ({"loss": "ppo"}, "loss= must be a function"),
    ],
)
async def test_a_fault_names_the_users_line_before_any_rollout(given, message, configure):
    rewarded = []
    with pytest.raises(OptionsError, match=message):
        await train(configure({"algo.kl.init_coef": 0}), prompts=PROMPTS, reward=rewarded.append, **given)
    assert not rewarded


async def test_a_fault_that_only_real_samples_show_ends_the_run(configure):
    def advantage(rewards):
        return rewards[: 1 if rewards[0] == 0.25 else None]

    with pytest.raises(OptionsError, match=r"test_user_functions.py, line \d+\).*\[0.25, 0.25, 0.25, 0.25\]"):
        await train(configure(), prompts=PROMPTS, reward=lambda sample: 0.25, advantage=advantage)


async def test_a_fault_after_the_first_step_leaves_a_checkpoint(configure):
    def advantage(rewards):
        return rewards / (len(rewards) - 1)

    config = configure({"rollout.batch_size": 1, "reward.max_failure_rate": 1})
    lone = lambda samples: [1, None, None, None] if samples[0].prompt == "b" else [1, 2, 3, 4]  # noqa: E731
    with pytest.raises(OptionsError, match="down to one reward"), np.errstate(divide="ignore"):
        await train(config, prompts=["a", "b"], group_reward=lone, advantage=advantage)
    assert (config.checkpoint_dir / "global_step1").is_dir()


def test_each_plugin_gets_the_modules_beside_it_in_any_process(tmp_path):
    packed = []
    for factor in (2, 3):
        (folder := tmp_path / f"sweep{factor}").mkdir()
        (folder / "__init__.py").touch()
        (folder / "sweep_settings.py").write_text(f"FACTOR = {factor}\n")
        (folder / "p.py").write_text("import sweep_settings\nadvantage = lambda r: r * sweep_settings.FACTOR\n")
        packed.append(PackedFunctions.pack(load_plugin(str(folder / "../" / folder.name / "p.py")), inline=False))
    assert "sweep_settings" not in sys.modules
    assert [each.unpack().advantage(1) for each in packed] == [2, 3]


def test_a_module_beside_a_script_travels_however_the_script_was_named(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    (tmp_path / "script_settings.py").write_text("FACTOR = 2\n")
    (tmp_path / "script.py").write_text("import script_settings\nadvantage = lambda r: r * script_settings.FACTOR\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        advantage = runpy.run_path(str(tmp_path / "below/../script.py"))["advantage"]
        packed = PackedFunctions.pack(UserFunctions(advantage), inline=False)
    del sys.modules["script_settings"]
    assert packed.unpack().advantage(1) == 2


async def test_what_would_learn_nothing_is_refused_or_named(configure, caplog):
    alone = configure({"algo.advantage.estimator": "reinforce", "rollout.n_samples_per_prompt": 1})
    with pytest.raises(OptionsError, match="gives 0 for a group of one"):
        await train(alone, prompts=PROMPTS, reward=runs.letters, advantage=lambda rewards: rewards - rewards.mean())
    await train(configure(), prompts=PROMPTS, reward=runs.letters, loss=lambda actions: -actions.old_log_probs)
    assert "has no gradient" in caplog.text


async def test_a_runs_saved_options_do_not_train_without_its_functions(configure):
    result = await train(configure(), prompts=PROMPTS, reward=runs.letters, advantage=np.sign)
    saved = Config.from_file(result.output_dir / "run.yaml").updated({"ckpt.overwrite": True})
    with pytest.raises(OptionsError, match="there is no advantage function"):
        await train(saved, prompts=PROMPTS, reward=runs.letters)


async def test_a_closure_that_cannot_travel_is_refused(configure, ray_address):
    lock = threading.Lock()
    with pytest.raises(OptionsError, match=r"line \d+\) cannot be sent to the workers.*lock"):
        config = configure({"cluster.address": ray_address})
        await train(config, prompts=PROMPTS, reward=runs.letters, loss=lambda actions: lock and actions.log_probs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist"),
        ("def los(actions): ...", "must define advantage"),
        ("import math\nmath.sqrt(-1)", r"(?s)plugin.py\", line 2.*ValueError"),
        ("def loss(:", r"(?s)plugin.py\", line 1.*SyntaxError"),
        ("def advantage(rewards): return rewards", "Both advantage= and --algo.plugin"),
    ],
)
async def test_a_bad_plugin(text, message, configure, tmp_path):
    if text:
        (tmp_path / "plugin.py").write_text(text)
    with pytest.raises(OptionsError, match=message):
        config = configure({"algo.plugin": tmp_path / "plugin.py"})
        await train(config, prompts=PROMPTS, reward=runs.letters, advantage=np.sign)
