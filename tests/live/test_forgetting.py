"""After `forget` or expiry, a reply's text is in no file of the run."""

import asyncio
import logging
from pathlib import Path

import numpy as np
import transformers

from async_rlhf import Trainer
from async_rlhf.tracking.report import write_report
from tests import runs
from tests.live.support import step


def files_with(config, text):
    ids = transformers.AutoTokenizer.from_pretrained(config.actor.model_name_or_path).encode(
        text, add_special_tokens=False
    )
    # By halves, since the end of one of the journal's pages may cut it.
    halves = [half.tobytes() for half in np.array_split(np.array(ids, "<i4"), 2)]
    forms = [text.encode(), str(ids)[1:-1].encode(), *halves]
    paths = (path for path in Path(config.ckpt.output_dir).rglob("*") if path.is_file())
    return {path.name for path in paths if any(form in path.read_bytes() for form in forms)}


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


async def test_later_turns_go_too_however_the_client_sends_them_back(configure):
    secret, raw_secret = "my card is 4000-1234", "zip 90210, flat 77b"
    async with Trainer(config := configure({"data.max_len": 256})) as trainer:
        first, raw = await trainer.generate([chat(secret), raw_secret], seed=1)
        [second] = await trainer.generate([chat(secret, first.text, "and")])
        later = await trainer.generate(
            [
                chat(secret, first.text, "and", second.text, "more"),
                chat(secret, first.text, "and", system="Today is Monday."),
                chat(secret, "an edited reply", "and"),
                f"{raw_secret}{raw.text}\nUser: and",
            ]
        )
        others = await trainer.generate([chat("hello"), chat("hello", "hi", "and"), "zip"])
        assert files_with(config, secret) == files_with(config, raw_secret) == {"journal.sqlite"}

        assert await trainer.forget(first.id) and await trainer.forget(raw.id)
        assert files_with(config, secret) == files_with(config, raw_secret) == set()
        assert not any([await trainer.forget(each.id) for each in (second, *later)])
        assert all([await trainer.feedback(each.id, 1) for each in others])


async def test_samples_and_the_report_lose_the_text_also_of_a_step_in_progress(configure, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "async_rlhf")
    texts = forgotten, in_progress, expired = "my card is 4000-1234", "zip 90210, flat 77b", "born 1970/01/02 in rome"
    async with Trainer(config := configure({"rollout.batch_size": 3})) as trainer:
        replies = await trainer.generate(texts)
        for reward, reply in enumerate(replies):
            await trainer.feedback(reply.id, reward)
        source = trainer._loop.source
        changed = source.weights_changed

        async def forget_after_the_update():
            await trainer.forget(replies[1].id)
            await changed()

        monkeypatch.setattr(source, "weights_changed", forget_after_the_update)
        await step(trainer)
        await trainer.checkpoint()
        await asyncio.to_thread(write_report, config.ckpt.output_dir)
        everywhere = {"journal.sqlite", "samples.jsonl", "report.html"}
        assert (files_with(config, forgotten), files_with(config, in_progress)) == (everywhere, set())

        await trainer.forget(replies[0].id)
        assert (files_with(config, forgotten), files_with(config, expired)) == (set(), everywhere)
    async with Trainer(config.updated({"live.max_age_days": 1e-9})) as trainer:
        await runs.eventually(lambda: trainer._run.live.feedback._erased > 0)
        assert not files_with(config, expired)
    lines = runs.lines(config, "samples")
    assert [(line["id"], line["reward"]) for line in lines] == [(reply.id, n) for n, reply in enumerate(replies)]
    assert not any(text in caplog.text for text in texts)
