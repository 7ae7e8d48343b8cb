"""`async-rlhf eval` and `async-rlhf export`, against what a run itself evaluates and exports."""

import asyncio
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from async_rlhf import CheckpointError, Config, Trainer, train
from async_rlhf.models.roles.actor import Actor
from async_rlhf.worker.models import WorkerModels
from testkit import runs
from tests.cli.support import LORA, command, records

RELEASED = Path(__file__).parents[1] / "released/run-8165c21"
EMA = {"train.enable_ema": True, "train.ema_beta": 0.5}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def trained(configure, tmp_path):
    """Trains for two steps, with a checkpoint after each, and gives the output folder."""

    def run(changes=()):
        config = configure({"ckpt.save_steps": 1} | dict(changes))
        asyncio.run(train(config, prompts=runs.prompts(8), reward=None if config.reward.files else runs.letters))
        return tmp_path / "run"

    return run


@pytest.fixture
def evaluated(tmp_path):
    """Options that evaluate, with files that a command can read."""
    rows = [{"input": f"x {row}:", "datasource": "ab"[row % 2]} for row in range(6)]
    (tmp_path / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "reward.py").write_text("def reward(sample):\n    return sum(map(ord, sample.response)) % 10 / 10\n")
    files = {"eval.dataset": str(tmp_path / "held_out.jsonl"), "reward.remote_url": str(tmp_path / "reward.py")}
    return files | {"reward.workers": 1}


@pytest.mark.parametrize("options", [{}, EMA, LORA, LORA | EMA], ids=str)
def test_a_checkpoint_exports_to_what_its_run_exported(options, trained, tiny_model, tmp_path):
    run, out = trained(options), tmp_path / "out"
    assert command("export", run / "checkpoints/global_step2", out) == 0
    assert runs.distance(out, run) == 0 < runs.distance(out, tiny_model())
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32
    assert AutoTokenizer.from_pretrained(out).chat_template


def test_a_checkpoint_of_a_run_in_bf16_exports_to_what_its_run_exported(trained, tiny_model, tmp_path):
    base, out = shutil.copytree(tiny_model(), tmp_path / "base"), tmp_path / "out"
    AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.bfloat16).save_pretrained(base)
    run = trained({"cluster.cpu_dtype": "bf16", "actor.model_name_or_path": str(base)} | LORA)
    assert command("export", run / "checkpoints/global_step2", out, "--dtype", "bf16") == 0
    assert runs.distance(out, run) == 0 < runs.distance(out, base)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16


def test_an_adapter_a_finished_run_and_an_unfinished_one_export(trained, tmp_path, capfd):
    run = trained(LORA | {"ckpt.path": str(tmp_path / "elsewhere")})
    assert command("export", run / "adapter", tmp_path / "merged") == 0
    assert command("export", run, tmp_path / "finished") == 0
    assert runs.distance(tmp_path / "merged", run) < 1e-6 and runs.distance(tmp_path / "finished", run) == 0
    (run / "model.safetensors").unlink()
    assert command("export", run, tmp_path / "unfinished") == 0
    assert "elsewhere/global_step2" in capfd.readouterr().out
    assert runs.distance(tmp_path / "unfinished", tmp_path / "finished") == 0


def test_a_released_checkpoint_exports_from_wherever_it_has_moved(tmp_path, monkeypatch, tiny_model, capfd):
    copy = shutil.copytree(RELEASED, tmp_path / "copy")
    manifest = copy / "run/checkpoints/global_step2/manifest.json"
    manifest.write_text(manifest.read_text().replace("/tmp/recording", str(tmp_path / "gone")))
    assert command("export", copy / "run", tmp_path / "out") == 0

    async def resume_and_save():
        async with Trainer(Config.from_file("run/run.yaml").updated({"ckpt.load_enable": True})) as trainer:
            await trainer.save(tmp_path / "resumed")

    monkeypatch.chdir(copy)
    asyncio.run(resume_and_save())
    assert runs.distance(tmp_path / "out", tmp_path / "resumed") == 0 < runs.distance(tmp_path / "out", "model")

    Path("model").rename("moved")
    assert command("export", "run", "again") == 2 and "--base" in capfd.readouterr().err
    assert command("export", "run", "again", "--base", tiny_model()) == 2 and "does not fit" in capfd.readouterr().err
    assert command("export", "run", "again", "--base", "moved") == 0
    assert runs.distance("again", tmp_path / "out") == 0


def test_export_refuses_what_would_lose_a_model_or_give_a_broken_one(trained, tiny_model, tmp_path, capfd, monkeypatch):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    run = trained(LORA | {"actor.model_name_or_path": str(base)})
    first, before = run / "checkpoints/global_step1", contents(tmp_path)
    for words, message in (
        ([tmp_path / "missing", "out"], "is no folder"),
        ([tmp_path, "out"], "holds no checkpoint"),
        ([first, run], "--overwrite"),
        ([first, base, "--overwrite"], "is made from"),
        ([run / "adapter", base, "--overwrite"], "is made from"),
        ([first, run / "run.yaml"], "it is a file"),
        ([first], "Missing: OUT"),
    ):
        assert command("export", *words) in (1, 2)
        assert message in capfd.readouterr().err
    assert contents(tmp_path) == before

    with pytest.raises(CheckpointError, match="own output would replace"):
        trained(
            {"actor.model_name_or_path": str(run / "adapter"), "ckpt.output_dir": str(base), "ckpt.overwrite": True}
        )

    state_dict = Actor.state_dict
    with monkeypatch.context() as patch:  # as earlier releases saved a diverged run
        patch.setattr(Actor, "state_dict", lambda self: _with_nan(state_dict(self)))
        trained({"ckpt.overwrite": True})
    assert command("export", first, tmp_path / "out") == 2 and "not finite" in capfd.readouterr().err
    (first / "actor/rank0.bin").write_text("cut off")
    assert command("export", first, tmp_path / "out") == 1 and "damaged" in capfd.readouterr().err
    assert not (tmp_path / "out").exists()


def _with_nan(state):
    return state | {"model": {name: torch.full_like(tensor, math.nan) for name, tensor in state["model"].items()}}


@pytest.mark.slow
def test_eval_gives_a_runs_own_numbers_and_leaves_its_files_alone(trained, evaluated, capfd, monkeypatch):
    run = trained(evaluated | LORA | {"eval.steps": 1, "algo.advantage.estimator": "gae"})
    before, own, samples = contents(run), records(run, "evals"), records(run, "eval_samples")
    assert len({line["eval_a_pass1"] for line in own}) == 3
    loaded = []
    monkeypatch.setattr(WorkerModels, "load", lambda _, role, spec: loaded.append(role))
    models = [(0, None), (1, run / "checkpoints/global_step1"), (2, run / "adapter"), (2, run)]
    for number, (step, model) in enumerate(models, 1):
        flags = ["--actor.model_name_or_path", model] * bool(model)
        assert command("eval", "--config", run / "run.yaml", "--ckpt.overwrite", *flags) == 0
        results, out = run / f"eval-{number}", capfd.readouterr().out
        assert records(results, "evals") == [own[step] | {"step": 0}]
        assert records(results, "eval_samples") == [s | {"step": 0} for s in samples if s["step"] == step]
        assert f"{own[step]['eval_b_pass4']:.3g} (" in out and str(results) in out
        assert ("To score the trained model" in out) == (model is None)
        assert not list(results.glob(".model*"))
    assert not loaded
    assert before.items() <= contents(run).items()
    assert command("report", results) == 0 and "without training" in (results / "report.html").read_text()


def test_eval_needs_only_a_model_prompts_and_a_reward(evaluated, tiny_model, tmp_path, capfd):
    options = {"actor.model_name_or_path": tiny_model(), "rollout.max_new_tokens": 4, "cluster.address": "inline"}
    options |= evaluated | {"ckpt.output_dir": tmp_path / "scores", "eval.steps": -1}

    def evaluate(without=None):
        return command("eval", *(word for k, v in options.items() if k != without for word in (f"--{k}", v)))

    assert evaluate("eval.dataset") == 2 and "--eval.dataset" in capfd.readouterr().err
    assert evaluate("reward.remote_url") == 2 and "no reward" in capfd.readouterr().err
    assert not (tmp_path / "scores").exists()
    assert evaluate() == 0
    assert len(records(tmp_path / "scores", "eval_samples")) == 24

    (tmp_path / "reward.py").write_text("def reward(sample):\n    return None\n")
    options["reward.max_failure_rate"] = 1
    assert evaluate() == 1 and "no score" in capfd.readouterr().err


@pytest.mark.slow
def test_a_sharded_checkpoint_exports_and_is_evaluated_on_a_cluster(trained, evaluated, ray_address, tmp_path):
    run = trained(
        evaluated | {"cluster.address": ray_address, "actor.num_gpus_per_node": 2, "train.colocate_all": True}
    )
    checkpoint = run / "checkpoints/global_step2"
    assert (checkpoint / "actor/rank1.bin").exists()
    assert command("export", checkpoint, tmp_path / "out") == 0
    assert runs.distance(tmp_path / "out", run) == 0
    assert command("eval", "--config", run / "run.yaml", "--actor.model_name_or_path", checkpoint) == 0
    assert records(run / "eval-1", "evals") == [records(run, "evals")[-1] | {"step": 0}]
