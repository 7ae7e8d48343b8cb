"""Records a small live run as a kill leaves it, which every later release must open whole.

`PYTHONPATH=CHECKOUT python record_live_run.py COMMIT` makes live-COMMIT/ with the release in CHECKOUT. In there, `run`
is the output folder after two steps, with ratings that wait, and expected.json has what its clients know. Never change
an earlier recording.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from async_rlhf import Config, Trainer

# The model and the prompts are those of the first recording, so that only the public names of a release are needed.
FIRST = Path(__file__).resolve().with_name("run-8165c21")
OPTIONS = {
    "actor.model_name_or_path": "model",
    "actor.adam.lr": 1e-2,
    "data.max_len": 96,
    "live.enable": True,
    "live.max_age_days": 100_000,
    "live.kept_versions": 2,
    "rollout.batch_size": 3,
    "rollout.max_new_tokens": 4,
    "logger.samples_per_step": -1,
    "ckpt.output_dir": "run",
    "ckpt.save_steps": 2,
    "ckpt.max_num": 1,
    "cluster.address": "inline",
    "cluster.device": "cpu",
}


async def record():
    shutil.copytree(FIRST / "model", "model")
    prompts = [json.loads(line)["input"] for line in (FIRST / "prompts.jsonl").read_text().splitlines()]
    async with Trainer(Config(**OPTIONS)) as trainer:
        late, unrated, forgotten = await trainer.generate(["late", "unrated", "forgotten"])
        for _ in range(2):
            for reward, reply in enumerate(await trainer.generate(prompts[:3])):
                await trainer.feedback(reply.id, reward)
            await anext(trainer.steps())
        await trainer.checkpoint()
        await trainer.forget(forgotten.id)
        chat = [{"role": "user", "content": "first"}]
        [first] = await trainer.generate([chat])
        chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "second"}]
        second, plain = await trainer.generate([chat, "plain"])
        for reward, reply in enumerate((late, second, plain)):
            await trainer.feedback(reply.id, reward)
        [greedy] = await trainer.generate(["q"], temperature=0, store=False)
        expected = {
            "greedy": {"token_ids": greedy.token_ids, "log_probs": greedy.log_probs},
            "waiting": [[late.id, 0], [first.id, 1], [second.id, 1], [plain.id, 2]],
            "unrated": unrated.id,
        }
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        # By another process, since closing a copied file would drop this one's locks on it.
        await asyncio.to_thread(subprocess.run, ["cp", "-r", "run", "killed"], check=True)
    shutil.rmtree("run")
    shutil.move("killed", "run")


if __name__ == "__main__":
    # A neutral place, since a checkpoint notes where its models were.
    scratch, target = Path("/tmp/recording"), Path(__file__).resolve().with_name(f"live-{sys.argv[1]}")
    scratch.mkdir()
    os.chdir(scratch)
    asyncio.run(record())
    Path(".gitattributes").write_text("* -text\n")
    shutil.move(scratch, target)
