"""A trained reward model, wherever it goes next: transformers, PPO, `export` and `serve-rm`."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import httpx
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from async_rlhf import Config, OptionsError, Trainer, cli, train
from async_rlhf.checkpoints import automatic
from async_rlhf.cli import serve_rm
from async_rlhf.models.io.checks import check_models
from async_rlhf.models.io.formats import ModelFiles
from async_rlhf.models.roles.reward import RewardModel
from async_rlhf.serving.rewards import app as reward_server
from async_rlhf.serving.rewards import batching
from async_rlhf.types import Chat
from testkit import architectures, runs, tiny
from testkit.servers import listening
from tests.algorithms import plain
from tests.models.support import CPU, save_encoder

TEXTS = [row["prompt"] + row[side] + " </s>" for row in plain.pairs(16) for side in ("chosen", "rejected")]


def classify(folder, texts=TEXTS, batch=False):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    parts = [texts] if batch else [[text] for text in texts]
    inputs = [tokenizer(part, padding=batch, return_tensors="pt") for part in parts]
    return torch.cat([model(**each).logits[:, 0] for each in inputs]).detach()


def scorer(folder, *flags):
    return serve_rm._load(serve_rm._config(["--reward.model_name_or_path", str(folder), *flags]))


def serving(folder, *flags):
    return scorer(folder, *flags).score


def client_of(*arguments, **options):
    app = reward_server.reward_app(*arguments, **options)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


@pytest.fixture(scope="module")
def reward_model(tiny_model, tmp_path_factory):
    """With LoRA and a checkpoint. Its base's pad token is its end token, as in many chat models."""
    base = tiny.save_model(tmp_path_factory.mktemp("base"), tokenizer=tiny.make_tokenizer(pad_is_eos=True))
    config = Config(
        algo={"name": "rm"},
        model={"model_name_or_path": base},
        adam={"lr": 1e-2},
        train={"batch_size": 8},
        ds={"lora": {"rank": 4}},
        ckpt={"output_dir": str(tmp_path_factory.mktemp("rm")), "save_steps": 5},
        cluster={"address": "inline", "device": "cpu"},
    )
    return asyncio.run(train(config, prompts=plain.pairs(40))).output_dir


def test_transformers_loads_it_and_its_mean_and_std_are_those_of_the_first_rows(reward_model):
    scores, settings = classify(reward_model), json.loads((reward_model / "config.json").read_text())
    assert (scores[::2] > scores[1::2]).all()
    assert (settings["mean"], settings["std"]) == pytest.approx((scores.mean().item(), scores.std().item()), abs=1e-4)
    assert settings["value_head_prefix"] == "score"
    torch.testing.assert_close(classify(reward_model, batch=True), scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3", "qwen3_5", "gpt_oss"])
async def test_other_architectures_load_as_classifiers(kind, offline, tmp_path):
    config = offline("rm", {"model.model_name_or_path": architectures.save(tmp_path / kind, kind)})
    result = await train(config, prompts=plain.pairs(16))
    assert classify(result.output_dir)[::2].mean() == pytest.approx(result.metrics["eval_chosen_reward"], abs=1e-4)


async def test_ppo_takes_its_rewards_and_starts_its_critic_from_it(reward_model, configure):
    options = {"reward.model_name_or_path": str(reward_model), "algo.advantage.estimator": "gae", "critic.adam.lr": 0}
    config = configure(options | {"critic.save_value_network": True, "reward.normalize_enable": True})
    result = await train(config, prompts=runs.prompts(4))
    assert runs.distance(result.output_dir / "critic", reward_model) == 0
    model = AutoModelForSequenceClassification.from_pretrained(reward_model)
    for sample in runs.lines(config, "samples"):
        hidden = model.model(torch.tensor([sample["prompt_ids"] + sample["response_ids"]])).last_hidden_state
        expected = (model.score(hidden[0, -1]).item() - model.config.mean) / model.config.std
        assert sample["reward"] == pytest.approx(expected, abs=1e-4)


def test_export_merges_its_adapter_and_converts_its_checkpoint(reward_model, tmp_path, caplog):
    base = json.loads((reward_model / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    moved = shutil.copytree(base, tmp_path / "moved")
    assert cli.main(["export", str(reward_model / "adapter"), str(tmp_path / "merged"), "--base", str(moved)]) == 0
    original, merged = (json.loads((each / "config.json").read_text()) for each in (reward_model, tmp_path / "merged"))
    assert (merged["mean"], merged["std"]) == (original["mean"], original["std"])
    assert cli.main(["export", str(reward_model / "checkpoints"), str(tmp_path / "converted")]) == 0
    converted = json.loads((tmp_path / "converted/config.json").read_text())
    assert (converted["mean"], converted["std"]) == (original["mean"], original["std"])
    older = shutil.copytree(reward_model / "checkpoints/global_step5", tmp_path / "older")
    manifest = json.loads((older / "manifest.json").read_text())
    del manifest["state"]["data"]["reward_scale"]
    (older / "manifest.json").write_text(json.dumps(manifest))
    assert cli.main(["export", str(older), str(tmp_path / "unscaled")]) == 0
    assert "has no mean and std" in caplog.text
    scaling = {"actor.model_name_or_path": base, "reward.normalize_enable": True}
    with pytest.raises(OptionsError, match=r"no mean and std for --reward.normalize_enable"):
        check_models(Config(**scaling, **{"reward.model_name_or_path": str(tmp_path / "unscaled")}))
    adapter = ModelFiles.read(Config(**{"actor.model_name_or_path": str(reward_model / "adapter")}), "actor")
    assert adapter.settings.trained_end_token_ids == original["trained_end_token_ids"] != []
    for folder in ("merged", "converted"):
        torch.testing.assert_close(classify(tmp_path / folder), classify(reward_model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("rolling", [False, True])
async def test_a_checkpoint_between_evaluations_has_the_scale_of_its_own_weights(
    rolling, offline, tmp_path, monkeypatch
):
    monkeypatch.setattr(automatic.Timer, "is_due", lambda *_: True)
    config = offline("rm", {"train.batch_size": 8} | ({} if rolling else {"ckpt.save_steps": 3}))
    async with Trainer(config, prompts=plain.pairs(40)) as trainer:
        async for _ in trainer.steps():
            if trainer.completed_steps == 3:
                break
    assert cli.main(["export", str(config.checkpoint_dir), str(tmp_path / "out")]) == 0
    scores, settings = classify(tmp_path / "out"), json.loads((tmp_path / "out/config.json").read_text())
    assert (settings["mean"], settings["std"]) == pytest.approx((scores.mean().item(), scores.std().item()), abs=1e-4)


async def test_concurrent_requests_share_batches_and_only_an_offender_fails(reward_model, monkeypatch):
    real, sizes, arrived = scorer(reward_model), [], threading.Event()

    def watched(texts):
        arrived.wait(30)
        sizes.append(len(texts))
        if "fault" in texts:
            raise RuntimeError("injected")
        return real.score(texts)

    submitted, submit = [], batching.Batcher.submit

    def count(batcher, texts):
        submitted.append(texts)
        if len(submitted) > len(TEXTS):
            arrived.set()
        return submit(batcher, texts)

    monkeypatch.setattr(batching.Batcher, "submit", count)
    async with client_of(replace(real, score=watched), 64) as client:
        *answers, failed = await asyncio.gather(
            *(client.post("/get_reward", json={"query": [text]}) for text in [*TEXTS, "fault"])
        )
        rewards = [reward for answer in answers for reward in answer.json()["rewards"]]
        assert failed.status_code == 500 and max(sizes) > len(TEXTS) / 4
    assert rewards == pytest.approx(classify(reward_model).tolist(), abs=1e-4)


async def test_bad_requests_and_the_limits(reward_model, monkeypatch):
    monkeypatch.setattr(reward_server, "MAX_WAITING_TEXTS", 3)
    monkeypatch.setattr(reward_server, "MAX_BODY_BYTES", 1000)
    score = scorer(reward_model, "--data.max_len", "8")
    async with client_of(replace(score, score=None), 2) as client:  # nothing is scored before it is refused
        for body, status in [
            ("not json", 400),
            ('{"queries": ["a"]}', 400),
            ('{"query": [1]}', 400),
            ('{"query": ["\\ud83d"]}', 400),
            ('{"query": ["a", "b", "c", "d"]}', 413),
            (" " * 1001, 413),
            ('{"query": ["a", "0123456789"]}', 413),
            ('{"query": ["a"], "labels": %s}' % ("[" * 100 + "]" * 100), 400),
            ('{"query": []}', 200),
        ]:
            assert (await client.post("/get_reward", content=body)).status_code == status, body
    monkeypatch.setattr(reward_server, "MAX_BODY_BYTES", 2**20)
    scored, texts = [], ["0123456789", "a" * 500_000 + "23456789", "23456789"]
    watched = replace(score, score=lambda batch: (scored.extend(batch), score.score(batch))[1])
    async with client_of(watched, 2, truncate=True) as client:
        answer = (await client.post("/get_reward", json={"query": texts})).json()
        assert (await client.post("/get_reward", json={"query": ""})).json()["extra_logs"] == {"reward_model_cut": [0]}
    assert answer["rewards"] == pytest.approx(answer["rewards"][-1:] * 3, abs=1e-5)
    assert answer["extra_logs"] == {"reward_model_cut": [1, 1, 0]} and max(map(len, scored)) < 20_000


async def test_a_newcomer_waits_for_one_long_text_and_not_for_its_whole_request():
    batches, started, arrived = [], threading.Event(), threading.Event()

    def lengths(texts):
        batches.append([*map(len, texts)])
        started.set()
        arrived.wait(30)
        return batches[-1]

    batcher = batching.Batcher(lengths, 256)
    large = asyncio.create_task(batcher.submit(["a" * 100_000] * 4))
    await asyncio.to_thread(started.wait, 30)
    small = asyncio.create_task(batcher.submit(["b"]))
    await asyncio.sleep(0)
    arrived.set()
    assert await asyncio.gather(large, small) == [[100_000] * 4, [1]] and batches[:2] == [[100_000], [1]]


def test_only_loopback_is_served_without_a_key(monkeypatch):
    monkeypatch.delenv(reward_server.KEY_VARIABLE, raising=False)
    assert serve_rm._key("127.0.0.1") is serve_rm._key("::1") is None
    for address in ("0.0.0.0", "::", "10.0.0.1"):
        with pytest.raises(OptionsError, match=reward_server.KEY_VARIABLE):
            serve_rm._key(address)
    monkeypatch.setenv(reward_server.KEY_VARIABLE, "a-key")
    assert serve_rm._key("0.0.0.0") == serve_rm._key("127.0.0.1") == "a-key"
    monkeypatch.setenv(reward_server.KEY_VARIABLE, "a/key")
    with pytest.raises(OptionsError, match="only letters"):
        serve_rm._key("0.0.0.0")


async def test_a_trainer_sends_the_key_and_stores_it_nowhere(reward_model, configure, monkeypatch, caplog):
    monkeypatch.setenv(reward_server.KEY_VARIABLE, key := "a-secret+0123=")
    caplog.set_level("DEBUG", "async_rlhf")
    app = reward_server.reward_app(scorer(reward_model), 8, key=key)
    async with listening(app) as address, httpx.AsyncClient(base_url=address, trust_env=False) as client:
        for given, status in [("", 401), ("Bearer no", 401), ("Basic x", 401), (f"Bearer {key}", 200)]:
            answer = await client.post("/get_reward", json={"query": "a"}, headers={"authorization": given})
            assert answer.status_code == status and key not in answer.text
        assert (await client.get("/health")).status_code == 200
        url = address.replace("//", "//:${ASYNC_RLHF_REWARD_KEY}@") + "/get_reward"
        folder = (await train(config := configure({"reward.remote_url": url}), prompts=["a"] * 4)).output_dir
    assert any(sample["reward"] for sample in runs.lines(config, "samples"))
    assert key not in caplog.text
    assert not [path for path in folder.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


async def test_it_is_given_texts_in_the_form_that_it_was_trained_on(offline, configure, tiny_model, tmp_path):
    """Like Gemma, its tokenizer adds a BOS, and its turns end on another token than the tokenizer's end token."""
    tokenizer = tiny.make_tokenizer(add_bos=True, reverse=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("}}\n", "}}<unk>\n")
    model = tiny.save_model(tmp_path / "model", tokenizer=tokenizer, eos_token_id=[tiny.EOS, tokenizer.unk_token_id])
    config = offline("rm", {"model.model_name_or_path": model})
    asked = [{"role": "user", "content": "q"}]
    rows = [{"prompt": "q", "chosen": "yes", "rejected": "no"}, {"prompt": asked, "chosen": "yes", "rejected": "no"}]
    folder = (await train(config, prompts=rows)).output_dir
    text, _, chat, _ = (line["prompt_ids"] + line["response_ids"] for line in runs.lines(config, "samples"))

    reader = RewardModel(configure({"reward.model_name_or_path": str(folder)}), CPU)._encoder
    assert [item.ids for item in reader.encode_texts(["qyes </s>", "<s>qyes </s>"], 64)] == [text, text]
    reply = tiny.sequence([5], tiny.make_tokenizer().encode("yes</s>"))
    assert reader.encode([(reply, Chat(asked))])[0].ids == chat


def test_a_classifier_of_berts_kind_is_served_too(tmp_path):
    folder = save_encoder(tmp_path, labels=["quality"])
    rewards = [reward for reward, _ in serving(folder)(["a text", "another"])]
    assert rewards == pytest.approx(classify(folder, ["a text", "another"]).tolist(), abs=1e-4)


@pytest.mark.slow
async def test_the_command_serves_a_run_on_loopback_and_logs_no_text(reward_model, configure):
    command = [sys.executable, "-m", "async_rlhf", "serve-rm", "--reward.model_name_or_path", reward_model]
    command += ["--port", "0", "--batch_size", "8", "--ds.packing_samples", "--cluster.device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Serving")).split()[1]
            config = configure({"reward.remote_url": url})
            await train(config, prompts=["private"] * 4)
        finally:
            server.send_signal(signal.SIGTERM)
        assert "private" not in server.stdout.read()
    assert url.startswith("http://127.0.0.1:") and server.returncode == 0
    samples, tokenizer = runs.lines(config, "samples"), tiny.make_tokenizer()
    texts = [tokenizer.decode(sample["prompt_ids"] + sample["response_ids"]) for sample in samples]
    assert [sample["reward"] for sample in samples] == pytest.approx(
        [r for r, _ in serving(reward_model)(texts)], abs=1e-4
    )
