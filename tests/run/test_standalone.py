"""A model that is served or evaluated without a training run."""

import contextlib

import pytest
import torch
from peft import LoraConfig, get_peft_model

from async_rlhf import Config, Trainer, WorkerError, train
from async_rlhf.checkpoints import disk
from async_rlhf.cluster.cluster import Cluster
from async_rlhf.engines.local import experts
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.engine_client import EngineClient
from async_rlhf.run import standalone
from async_rlhf.run.folder.claim import serving_folder
from async_rlhf.worker.models import WorkerModels
from testkit import routing, runs, vision_models


@contextlib.asynccontextmanager
async def serving(config):
    """Gives the function that asks for a greedy reply, and the responder."""
    async with contextlib.AsyncExitStack() as stack:
        responder = await standalone.serve_model(stack, alone(config), Cluster("inline"))

        async def ask(prompt):
            settings = responder.settings(0, None, None, False, temperature=0)
            return (await responder.generate([prompt], settings))[0]

        yield ask, responder


def alone(config):
    return config.updated({"algo.advantage.estimator": "reinforce", "algo.kl.init_coef": 0})


@pytest.fixture
def loaded(monkeypatch):
    """The roles that workers load, each with whether it is trainable."""
    roles, load = [], WorkerModels.load

    def noting(models, role, spec):
        roles.append((role, spec.trained))
        load(models, role, spec)

    monkeypatch.setattr(WorkerModels, "load", noting)
    return roles


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
async def test_engines_alone_give_the_replies_of_a_run_for_an_adapter_that_also_changes_the_tower(
    engine, configure, vision_model, tmp_path, loaded
):
    torch.manual_seed(0)
    settings = LoraConfig(r=4, lora_alpha=32, target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(vision_models.own_model(vision_model("idefics3")), settings).save_pretrained(tmp_path / "adapter")
    options = {"actor.model_name_or_path": str(tmp_path / "adapter"), "data.max_images_per_prompt": 1}
    config = configure(options | {"data.max_len": 256, "data.apply_chat_template": True})
    row = {"input": "<image>What is it?", "images": [vision_models.data_url()]}
    async with Trainer(config, prompts=[row], reward=runs.letters) as trainer:
        [expected] = await trainer.generate([row], temperature=0)

    loaded.clear()
    async with serving(config.updated({"rollout.engine": engine})) as (ask, _):
        reply = await ask(row)
    assert not loaded and reply.token_ids == expected.token_ids
    assert reply.log_probs == pytest.approx(expected.log_probs, abs=1e-3)
    assert not disk.scratch_paths(tmp_path / "run", "model")


async def test_engines_alone_record_no_experts(configure, tmp_path, monkeypatch):
    tapped = []
    monkeypatch.setattr(experts, "tap_routers", lambda _, kind: tapped.append(kind))
    mixture = routing.save(tmp_path / "mixture", "qwen3_moe")
    async with serving(configure({"actor.model_name_or_path": str(mixture)})) as (ask, _):
        assert (await ask("Hello")).token_ids
    assert not tapped


async def test_a_request_outlasts_its_engine_until_the_restarts_are_used_up(configure, monkeypatch):
    deaths, generate = [], EngineClient.generate

    async def dying(engine, *args):
        if deaths:
            await engine.workers.stop(deaths.pop())
        return await generate(engine, *args)

    monkeypatch.setattr(EngineClient, "generate", dying)
    async with serving(configure({"cluster.max_restarts": 1})) as (ask, responder):
        before = await ask("q")
        deaths.append("It died.")
        assert (await ask("q")).token_ids == before.token_ids and not (deaths or responder.failure())
        deaths.append("It died again.")
        with pytest.raises(WorkerError, match=r"(?s)died again.*max_restarts"):
            await ask("q")
        assert responder.failure()


async def test_an_evaluation_loads_only_the_frozen_models_that_score_it(configure, tiny_model, tmp_path, loaded):
    (prompts := tmp_path / "prompts.txt").write_text("a:\nb:\n")
    options = {"reward.model_name_or_path": tiny_model(classifier=True, num_labels=1), "eval.dataset": str(prompts)}
    config = configure(options | {"teacher.model_name_or_path": tiny_model(seed=1), "train.max_steps": 1})
    await train(config, prompts=runs.prompts(4))
    loaded.clear()
    scored = alone(config.updated({"ckpt.output_dir": str(tmp_path / "scores")}))
    metrics = await standalone.evaluate_model(scored, Cluster("inline"))
    assert loaded == [("actor", False), ("reward", False), ("teacher", False)]
    assert metrics | {"step": 0} == pytest.approx(runs.lines(config, "evals")[0])


@pytest.mark.parametrize(
    ("options", "bundles"),
    [
        ({}, (4,)),
        ({"train.async_enable": True}, (4,)),
        ({"actor.num_gpus_per_node": 2}, (2,)),
        ({"vllm.num_engines": 4}, (1, 1, 1, 1)),
        ({"vllm.num_engines": 2, "vllm.tensor_parallel_size": 2, "actor.num_gpus_per_node": 3}, (2, 2)),
    ],
)
def test_no_gpu_is_kept_for_an_actor(options, bundles):
    config = Config(**standalone.without_training({"actor.model_name_or_path": "model"} | options))
    layout = standalone._engines_alone(config, Machine(gpus_per_node=(4,), cores=8))
    assert [(group.roles, group.bundles) for group in layout.groups] == [(("rollout",), bundles)]


async def test_servers_leave_the_output_folder_to_a_run_and_use_their_own_folders_again(configure, tmp_path):
    output = tmp_path / "run"
    with serving_folder(output) as first, serving_folder(output) as second:
        (converted := disk.scratch_path(first, "model")).mkdir()
        await train(configure({"train.max_steps": 1}), prompts=runs.prompts(4), reward=runs.letters)
        assert first != second and converted.exists()
    with serving_folder(output) as third:
        assert third == first and not converted.exists()
    assert sorted(output.glob("serve-*")) == [first, second]
