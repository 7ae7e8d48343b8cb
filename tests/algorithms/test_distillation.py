"""A teacher, and a reference that is not the actor, against plain transformers."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

from async_rlhf import CheckpointError, Config, Environment, OptionsError, RewardError, cli, train
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.models.roles.reference import UNKNOWN_LOG_PROB
from testkit import runs, tiny
from tests.algorithms.gradients import DESCENT, PROMPTS, assert_plain_gradient


@pytest.fixture
def teacher(tiny_model):
    return tiny_model("gpt2", seed=1)


def gap(teacher, sample, log_probs):
    return (runs.plain_log_probs(AutoModelForCausalLM.from_pretrained(teacher).eval(), sample)[0] - log_probs).detach()


@pytest.mark.slow
async def test_alone_on_devices_of_its_own(configure, teacher, ray_address):
    placement = {"cluster.address": ray_address, "teacher.num_gpus_per_node": 1, "algo.advantage.estimator": "gae"}
    config = configure(DESCENT | placement | {"teacher.model_name_or_path": teacher})
    result = await train(config, prompts=PROMPTS, eval_prompts=["held out"])
    assert_plain_gradient(config, lambda sample, log_probs, _: -gap(teacher, sample, log_probs) * log_probs)

    groups = {event["name"].split(".")[0]: event["args"]["group"] for event in runs.work(config)}
    assert groups == {role: role for role in ("actor", "teacher", "rollout")}, "no critic, and no reference"
    student = AutoModelForCausalLM.from_pretrained(config.actor.model_name_or_path)

    def kl(samples):
        return (
            -torch.stack([gap(teacher, s, runs.plain_log_probs(student, s)[0]).mean() for s in samples]).mean().item()
        )

    assert result.metrics["teacher_kl"] == pytest.approx(kl(runs.lines(config, "samples")), abs=1e-5)
    before = runs.lines(config, "evals")[0]
    held_out = [sample for sample in runs.lines(config, "eval_samples") if sample["step"] == 0]
    assert before["eval_teacher_kl"] == pytest.approx(kl(held_out), abs=1e-5)
    assert not [name for name in before if "pass" in name], "there is no reward to report"


async def test_added_to_a_reward_on_shared_devices(configure, teacher):
    options = {"teacher.model_name_or_path": teacher, "teacher.coef": 0.5, "algo.advantage.estimator": "dr_grpo"}
    config = configure(DESCENT | options | {"algo.kl.init_coef": 0})
    await train(config, prompts=PROMPTS, reward=runs.letters)
    samples = runs.lines(config, "samples")

    def loss(sample, log_probs, _):
        baseline = sum(other["reward"] for other in samples if other["row"] == sample["row"]) / 4
        return -(sample["reward"] - baseline + 0.5 * gap(teacher, sample, log_probs)) * log_probs

    assert_plain_gradient(config, loss)


@pytest.mark.parametrize("lora", [0, 2])
async def test_the_kl_is_measured_against_the_named_reference(lora, configure, teacher):
    config = configure({"ref.model_name_or_path": teacher, "ds.lora.rank": lora})
    result = await train(config, prompts=PROMPTS, reward=runs.letters)
    actor = AutoModelForCausalLM.from_pretrained(config.actor.model_name_or_path)
    gaps = [gap(teacher, s, runs.plain_log_probs(actor, s)[0]).mean() for s in runs.lines(config, "samples")]
    assert abs(result.metrics["kl"]) > 1e-3
    assert result.metrics["kl"] == pytest.approx(-torch.stack(gaps).mean().item(), abs=1e-5)


@pytest.mark.parametrize("role", ["teacher", "ref"])
@pytest.mark.parametrize("difference", ["order", "added token", "classifier"])
async def test_another_vocabulary_is_refused(role, difference, configure, tmp_path):
    tokenizer = tiny.make_tokenizer(reverse=difference == "order")
    if difference == "added token":
        tokenizer.add_tokens(["<think>"])
    path = tiny.save_model(tmp_path / "other", tokenizer=tokenizer, classifier=difference == "classifier")
    message = "score head" if difference == "classifier" else "another vocabulary"
    with pytest.raises(OptionsError, match=rf"--{role}.model_name_or_path.*{message}"):
        await train(configure({f"{role}.model_name_or_path": path}), prompts=PROMPTS, reward=runs.letters)


async def test_a_reward_that_is_only_evaluated_adds_nothing_to_the_gradient(configure, teacher):
    config = configure(DESCENT | {"teacher.model_name_or_path": teacher, "algo.advantage.estimator": "gae"})
    probe = Environment("probe", eval_prompts=["held out"], reward=lambda sample: 2.0, weight=0)
    result = await train(config, environments=[Environment("taught", prompts=PROMPTS), probe])
    assert_plain_gradient(config, lambda sample, log_probs, _: -gap(teacher, sample, log_probs) * log_probs)
    assert result.metrics["eval_probe_pass1"] == 2


async def test_ids_that_only_pad_the_students_vocabulary_are_unlikely_to_the_teacher(configure, teacher, tiny_model):
    padded = tiny_model(vocab_size=96)
    config = configure({"actor.model_name_or_path": padded, "teacher.model_name_or_path": teacher})
    result = await train(config, prompts=PROMPTS)
    student, grader = (AutoModelForCausalLM.from_pretrained(path).eval() for path in (padded, teacher))
    kls, unknown = [], 0
    for sample in runs.lines(config, "samples"):
        ids = torch.tensor(sample["response_ids"])
        graded = runs.plain_log_probs(grader, sample | {"response_ids": ids.where(ids < 64, 0).tolist()})[0]
        kls.append((runs.plain_log_probs(student, sample)[0] - graded.where(ids < 64, UNKNOWN_LOG_PROB)).mean())
        unknown += (ids >= 64).sum()
    assert unknown and result.metrics["teacher_kl"] == pytest.approx(torch.stack(kls).mean().item(), abs=1e-4)


def test_the_lowest_kl_is_the_best_and_eval_repeats_it(configure, teacher, tmp_path, capfd):
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"q {row}:\n" for row in range(12)))
    data = {"data.prompt_dataset": str(prompts), "eval.dataset": str(prompts), "eval.steps": 1}
    config = configure(data | {"teacher.model_name_or_path": teacher})
    run = asyncio.run(train(config)).output_dir
    kls = {line["step"]: line["eval_teacher_kl"] for line in runs.lines(config, "evals") if line["step"]}
    assert len(set(kls.values())) == 3
    assert CheckpointStore(config).checkpoints()[0].name == f"global_step{min(kls, key=kls.get)}"
    assert cli.main(["eval", "--config", str(run / "run.yaml"), "--actor.model_name_or_path", str(run)]) == 0
    assert f"eval_teacher_kl {kls[3]:.4g}" in capfd.readouterr().out


async def test_a_run_never_replaces_a_model_or_prompts_that_it_reads(configure):
    config = configure()
    run = (await train(config, prompts=PROMPTS, reward=runs.letters)).output_dir
    inputs = [{f"{role}.model_name_or_path": str(run)} for role in ("teacher", "ref")]
    for changes in (*inputs, {"environments": [{"name": "a", "prompts": str(run / "samples.jsonl")}]}):
        prompts = None if "environments" in changes else PROMPTS
        with pytest.raises(CheckpointError, match="own output would replace"):
            await train(config.updated(changes | {"ckpt.overwrite": True}), prompts=prompts, reward=runs.letters)


async def test_what_acts_on_a_reward_is_not_ignored_in_silence(configure, teacher, caplog):
    config = configure({"teacher.model_name_or_path": teacher, "reward.stop_properly_penalty_coef": -5})
    with pytest.raises(OptionsError, match="advantage function works on rewards"):
        await train(config, prompts=PROMPTS, advantage=lambda rewards: rewards)
    result = await train(config, prompts=PROMPTS)
    assert "--reward.stop_properly_penalty_coef has no effect" in caplog.text and "not trained on" not in caplog.text
    saved = Config.from_file(result.output_dir / "run.yaml").updated({"ckpt.overwrite": True})
    await train(saved, prompts=PROMPTS, reward=runs.letters)
    assert "the reward is reported, and not trained on" in caplog.text


async def test_an_agent_without_a_reward_is_shown_the_way_to_distil_alone(configure, teacher):
    async def agent(episode):
        await episode.generate()

    config = configure({"teacher.model_name_or_path": teacher})
    with pytest.raises(RewardError, match="estimator none"):
        await train(config, prompts=PROMPTS, agent=agent)
    result = await train(config.updated({"algo.advantage.estimator": "none"}), prompts=PROMPTS, agent=agent)
    assert result.metrics["actor_grad_norm"] > 0
