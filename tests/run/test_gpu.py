"""Whole runs on one GPU, without Ray or vLLM."""

from statistics import fmean

import pytest

from async_rlhf import Datum, PolicyPool, train
from async_rlhf.errors import DivergedError
from testkit import architectures, runs

pytestmark = pytest.mark.gpu

GPU = {"cluster.device": "cuda", "rollout.engine": "transformers"}
BF16_GAP = 0.03


@pytest.mark.parametrize(
    "options",
    [
        {"ds.param_dtype": "bf16"},
        {"ds.param_dtype": "fp16"},
        {"algo.advantage.estimator": "gae", "ds.enable_sleep": True},
        {"train.async_enable": True, "train.max_staleness": 2, "train.partial_rollout_enable": True},
        {"ds.lora.rank": 8, "ds.lora.target_modules": "lm_head", "actor.adam.lr": 2e-2},
        {"actor.gradient_checkpointing_enable": True, "ds.adam_offload": True, "train.enable_ema": True},
        {"actor.optim": "muon"},
        {"train.compile": True},
    ],
    ids=lambda options: "-".join(map(str, next(iter(options.items())))),
)
async def test_the_reward_rises(options, configure):
    config = configure(GPU | {"actor.adam.lr": 4e-3, "rollout.batch_size": 8, "train.max_steps": 20} | options)
    await train(config, prompts=runs.prompts(160), reward=runs.letters)
    rewards = [line["reward"] for line in runs.lines(config, "metrics")]
    assert fmean(rewards[-3:]) > rewards[0] + 0.2


@pytest.mark.parametrize("kind", architectures.ARCHITECTURES)
async def test_the_engine_and_the_actor_agree_after_updates(kind, configure, tmp_path):
    config = configure(GPU | {"actor.model_name_or_path": architectures.save(tmp_path / kind, kind)})
    await train(config, prompts=runs.prompts(12), reward=runs.letters)
    metrics = runs.lines(config, "metrics")
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-3) and metrics[-1]["actor_grad_norm"] > 0
    assert max(line["logprob_gap"] for line in metrics) < BF16_GAP


async def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(configure):
    options = GPU | {"algo.advantage.estimator": "gae", "train.full_determinism_enable": True, "ckpt.save_steps": 2}
    whole, broken = configure(options, "whole"), configure(options, "broken")
    await train(whole, prompts=runs.prompts(16), reward=runs.letters)
    await train(broken.updated({"train.max_steps": 2}), prompts=runs.prompts(16), reward=runs.letters)
    await train(broken.updated({"ckpt.load_enable": True}), prompts=runs.prompts(16), reward=runs.letters)
    assert runs.distance(whole.ckpt.output_dir, broken.ckpt.output_dir) == 0


async def test_evaluating_changes_nothing_that_is_trained(configure):
    options = GPU | {"train.full_determinism_enable": True}
    plain, evaluated = configure(options, "plain"), configure(options | {"eval.steps": 1}, "evaluated")
    await train(plain, prompts=runs.prompts(12), reward=runs.letters)
    await train(evaluated, prompts=runs.prompts(12), reward=runs.letters, eval_prompts=runs.prompts(3))
    assert runs.distance(plain.ckpt.output_dir, evaluated.ckpt.output_dir) == 0


async def test_a_gradient_that_is_not_finite_skips_its_update(configure):
    def loss(actions):
        return (actions.log_probs - actions.log_probs.detach()).sqrt()  # 0, with an infinite slope

    with pytest.raises(DivergedError, match="never had a finite gradient"):
        await train(config := configure(GPU), prompts=runs.prompts(4), reward=runs.letters, loss=loss)
    assert [line["actor_skipped_updates"] for line in runs.lines(config, "metrics")] == [1]


@pytest.mark.parametrize(("rank", "options"), [(4, {}), (0, {}), (4, {"ds.load_in_4bit": True})], ids=str)
async def test_a_pools_policy_learns_and_goes_on_from_its_checkpoint(configure, tmp_path, rank, options):
    datum = Datum([3, 9, 14, 20], [0, 1, 1, 1])

    async def step(policy):
        loss = (await policy.forward_backward([datum])).loss
        await policy.optim_step(lr=0.002)
        return loss

    if options:
        pytest.importorskip("bitsandbytes")
    config = configure(GPU | {"train.full_determinism_enable": True, "ds.lora.rank": 4} | options)
    async with PolicyPool(config) as pool:
        policy = await pool.create("a", lora_rank=rank)
        first = await step(policy)
        await policy.checkpoint(tmp_path / "saved")
        later = [await step(policy), await step(policy)]
        [reply] = await policy.generate(["q 1:"], max_new_tokens=6, temperature=1)
        [scores] = await policy.log_probs([reply.prompt_ids + reply.token_ids])
    assert later[1] < first
    assert reply.log_probs == pytest.approx(scores[len(reply.prompt_ids) :], abs=BF16_GAP)
    async with PolicyPool(config) as pool:
        policy = await pool.create("b", checkpoint=tmp_path / "saved")
        assert [await step(policy), await step(policy)] == later
