"""What a stage wrote its prompts with goes with its export, its adapter and its checkpoints."""

import asyncio
import json
from pathlib import Path

import httpx
import pytest

from async_rlhf import Config, Trainer, cli, train
from async_rlhf.options.tree import OPTIONS
from testkit import runs, tiny

TEXT = {"prompt": "q", "completion": "y"}
CHAT = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "y"}]}
PAIR = {"prompt": "q", "chosen": "y", "rejected": "n"}
OWN = (
    "{% for m in messages %}{{ m.role[0] }}{{ mark }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a{{ mark }}{% endif %}"
)
STAGES = {
    "input template": (TEXT, {"data.input_template": "u:{}\na:"}, "u:q\na:"),
    "chat template for text": (TEXT, {"data.apply_chat_template": True}, "<s>user:q\n<s>assistant:"),
    "chats": (CHAT, {"data.tokenizer_chat_template": OWN, "data.chat_template_kwargs": {"mark": "!"}}, "u!q</s>a!"),
}


@pytest.fixture
def stage(tmp_path):
    def build(name, model, folder, options=()):
        base = {"algo.name": name, "actor.model_name_or_path": str(model), "ckpt.output_dir": str(tmp_path / folder)}
        return Config(**base | {"cluster.address": "inline", "cluster.device": "cpu"} | dict(options))

    return build


def prompt_of(config, row, **given):
    asyncio.run(train(config, prompts=[row], **given))
    return runs.lines(config, "samples")[0]["prompt"]


@pytest.mark.parametrize("kind", STAGES)
def test_later_stages_and_eval_write_prompts_as_the_first_did(kind, stage, tiny_model, tmp_path):
    row, options, expected = STAGES[kind]
    first = stage("sft", tiny_model(), "sft", {"ds.lora.rank": 2, "ckpt.save_steps": 2, **options})
    assert prompt_of(first, row) == expected
    out, checkpoint = Path(first.ckpt.output_dir), first.checkpoint_dir / "global_step2"
    assert cli.main(["export", str(checkpoint), str(tmp_path / "converted")]) == 0
    assert cli.main(["export", str(out / "adapter"), str(tmp_path / "merged")]) == 0

    for model in (out, out / "adapter", tmp_path / "converted", tmp_path / "merged"):
        assert prompt_of(stage("dpo", model, f"dpo-{model.name}"), PAIR) == expected
    rl = stage("rl", tmp_path / "dpo-sft", "rl", {"rollout.max_new_tokens": 2})
    assert prompt_of(rl, "q", reward=runs.letters) == expected

    (tmp_path / "rows.jsonl").write_text(json.dumps({"input": "q", "answer": "1"}))
    (tmp_path / "reward.py").write_text("def reward(sample):\n    return 1\n")
    flags = f"""eval --actor.model_name_or_path {checkpoint} --eval.dataset {tmp_path}/rows.jsonl --reward.workers 1
        --reward.remote_url {tmp_path}/reward.py --rollout.max_new_tokens 2 --cluster.address inline
        --ckpt.output_dir {tmp_path}/eval"""
    assert cli.main(flags.split()) == 0
    assert json.loads((tmp_path / "eval/eval_samples.jsonl").read_text().splitlines()[0])["prompt"] == expected


def test_a_stage_that_is_given_another_template_uses_and_exports_that(stage, tiny_model):
    first = stage("sft", tiny_model(), "sft")
    prompt_of(first, CHAT)
    second = stage("dpo", first.ckpt.output_dir, "dpo", {"data.input_template": "{}?"})
    assert prompt_of(second, PAIR) == prompt_of(stage("sft", second.ckpt.output_dir, "again"), TEXT) == "q?"


@pytest.mark.parametrize(("chat_template", "row"), [(None, CHAT), (tiny.CHAT_TEMPLATE, TEXT)])
async def test_chats_are_answered_in_the_input_template_that_was_trained(chat_template, row, stage, tmp_path):
    tokenizer = tiny.make_tokenizer(add_bos=True)
    tokenizer.chat_template = chat_template
    model = tiny.save_model(tmp_path / "model", tokenizer=tokenizer)
    await train(first := stage("sft", model, "sft", {"data.input_template": "u:{}\na:"}), prompts=[row])

    config, key = stage("rl", first.ckpt.output_dir, "rl", {"rollout.max_new_tokens": 8}), "k" * 32
    async with Trainer(config, prompts=["q"], reward=runs.letters) as trainer:
        transport, headers = httpx.ASGITransport(trainer.asgi(api_key=key)), {"Authorization": f"Bearer {key}"}
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers=headers) as client:
            body = {"messages": CHAT["messages"][:1], "temperature": 0}
            answer = (await client.post("/v1/chat/completions", json=body)).json()
        [reply] = await trainer.generate(["q"], temperature=0)
    assert answer["usage"]["prompt_tokens"] == len(tokenizer.encode("u:q\na:"))
    assert answer["choices"][0]["message"]["content"] == reply.text


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eval.steps": -1},
        {"teacher.model_name_or_path": "teacher"},
        {"live.enable": True},
        {"algo.name": "sft", "ds.lora.rank": 8},
        {"algo.name": "dpo", "data.max_len": 512, "data.apply_chat_template": False},
    ],
)
def test_a_config_and_its_copy_leave_the_same_options_open(options):
    config = Config(**{"actor.model_name_or_path": "model"} | options)
    copy = Config(**json.loads(json.dumps(config.to_dict())))
    assert (copy.to_dict(), copy.eval.never) == (config.to_dict(), config.eval.never)
    assert [each.is_left_open(copy) for each in OPTIONS.values()] == [o.is_left_open(config) for o in OPTIONS.values()]
