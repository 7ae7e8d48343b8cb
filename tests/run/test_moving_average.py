"""With --train.enable_ema, evaluations score what is exported, and nothing else ever sees the average."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from async_rlhf import Trainer, cli, train
from async_rlhf.roles.alternation import Alternation
from testkit import runs

EMA = {"train.enable_ema": True, "train.ema_beta": 0.5, "actor.adam.lr": 0.03, "eval.steps": 1}
LORA = {"ds.lora.rank": 2, "ds.lora.alpha": 16}
ASYNC = {"train.async_enable": True}
TWO_RANKS = {"actor.num_gpus_per_node": 2}
VLLM = {"rollout.engine": "vllm", "vllm.enforce_eager": True, "vllm.enable_prefix_caching": True}
HELD_OUT = ["x:", "y:", "z:"]
GIVEN = {"prompts": runs.prompts(12), "eval_prompts": HELD_OUT, "reward": runs.letters}


def last_evaluation(config):
    samples = runs.lines(config, "eval_samples")
    return [sample for sample in samples if sample["step"] == samples[-1]["step"]]


def is_greedy(model, sample):
    ids, start = torch.tensor(sample["prompt_ids"] + sample["response_ids"]), len(sample["prompt_ids"])
    return model(ids[None]).logits[0, start - 1 : -1].argmax(-1).tolist() == sample["response_ids"]


@pytest.mark.parametrize(
    ("options", "ray"),
    [
        pytest.param({}, False, id="the engine shares the model"),
        pytest.param(LORA | ASYNC, False, id="LoRA, async"),
        pytest.param(TWO_RANKS | {"train.colocate_all": True}, True, id="two ranks", marks=pytest.mark.slow),
        pytest.param(TWO_RANKS | LORA | {"vllm.num_engines": 1}, True, id="engine apart", marks=pytest.mark.slow),
        pytest.param(VLLM | LORA, False, id="vLLM, LoRA", marks=pytest.mark.vllm),
    ],
)
async def test_the_export_is_evaluated_and_training_is_as_without_evaluation(options, ray, configure, request):
    options = EMA | {"eval.temperature": 0, "algo.kl.init_coef": 0} | options
    cluster = {"cluster.address": request.getfixturevalue("ray_address")} if ray else {}
    on = configure(options | cluster, "on")
    await train(on, **GIVEN)
    exported = AutoModelForCausalLM.from_pretrained(on.ckpt.output_dir)
    assert all(is_greedy(exported, sample) for sample in last_evaluation(on))
    fresh = [line for line in runs.lines(on, "metrics") if not line["staleness_max"]]
    assert max(line["logprob_gap"] for line in fresh) < 1e-3
    if ray or "rollout.engine" in options:
        assert len(fresh) == 3  # which shows as much as a second run would
        return

    off = configure(options | {"eval.steps": -1, "train.enable_ema": False}, "off")
    await train(off, **GIVEN)
    assert runs.lines(on, "samples") == runs.lines(off, "samples")
    trained = AutoModelForCausalLM.from_pretrained(off.ckpt.output_dir)
    assert not all(is_greedy(trained, sample) for sample in last_evaluation(on)), "the two can be told apart"


def test_the_last_evaluation_is_what_eval_gives_for_the_export(configure, tiny_model, tmp_path):
    (tmp_path / "held_out.txt").write_text("\n".join(HELD_OUT))
    data = {"eval.dataset": str(tmp_path / "held_out.txt"), "teacher.model_name_or_path": tiny_model(seed=1)}
    config = configure(EMA | data)
    asyncio.run(train(config, prompts=runs.prompts(8)))
    run = Path(config.ckpt.output_dir)
    assert cli.main(["eval", "--config", str(run / "run.yaml"), "--actor.model_name_or_path", str(run)]) == 0
    again = json.loads((run / "eval-1/evals.jsonl").read_text())
    assert "eval_teacher_kl" in again and again == pytest.approx(runs.lines(config, "evals")[-1] | {"step": 0})


@pytest.mark.parametrize("options", [{}, ASYNC | {"train.partial_rollout_enable": True}], ids=["sync", "partial"])
async def test_a_caller_gets_the_trained_weights_in_the_middle_of_an_evaluation(options, configure):
    config = configure(EMA | options | {"eval.temperature": 0, "eval.n_samples_per_prompt": 1, "train.max_steps": 2})
    during = []

    async def probe():
        [reply] = await trainer.generate(["q 0:"], temperature=0, max_new_tokens=1)
        return reply.policy_version, pytest.approx(reply.log_probs[0], abs=1e-5)

    async def agent(episode):  # its second turn needs the average again
        await episode.generate()
        if episode.prompt in HELD_OUT:
            during.append(await probe())
        await episode.observe("!")
        await episode.generate()

    async with Trainer(config, **GIVEN, agent=agent) as trainer:
        expected = [await probe()]
        expected += [await probe() async for _ in trainer.steps()]
        exported = AutoModelForCausalLM.from_pretrained(await trainer.save())
    assert [(version, each.expected) for version, each in during] == [each for each in expected for _ in HELD_OUT]
    for sample in last_evaluation(config):
        ids = torch.tensor(sample["prompt_ids"] + sample["response_ids"])
        best = exported(ids[None]).logits[0, len(sample["prompt_ids"]) - 1 : -1].argmax(-1).tolist()
        assert all(a == b for a, b, own in zip(best, sample["response_ids"], sample["action_mask"], strict=True) if own)


async def test_the_sides_take_turns_and_a_request_that_gives_up_blocks_nobody():
    lock, log, release = Alternation(), [], asyncio.Event()

    async def use(name, averaged):
        async with lock.side(averaged):
            log.append(name)
            await release.wait()
            assert lock.averaged == averaged

    sides = {"a": False, "b": False, "C": True, "d": False, "E": True, "F": True}
    tasks = {name: asyncio.create_task(use(name, averaged)) for name, averaged in sides.items()}
    await asyncio.sleep(0)
    assert log == ["a", "b"]
    tasks.pop("E").cancel()
    release.set()
    await asyncio.gather(*tasks.values())
    assert log == ["a", "b", "C", "F", "d"]
