"""A run that a release left half done goes on from its own run.yaml, and ends as it did under that release."""

import json
import shutil
from pathlib import Path

import pytest

from async_rlhf import CheckpointError, Config, cli, train
from testkit import runs

RECORDINGS = sorted(Path(__file__).parent.glob("run-*"))
CLOCKED = ("timing/", "busy/", "wait/", "tokens_per_second")


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.name)
def test_a_released_checkpoint_resumes_to_the_same_end(recording, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(recording, tmp_path / "copy"))
    assert Config.from_file("run/run.yaml").train.num_episodes == 2

    assert cli.main(["train", "--config", "run/run.yaml", "--ckpt.load_enable"]) == 0

    for name in ("samples.jsonl", "metrics.jsonl"):
        olds, news = read(f"finished/{name}"), read(f"run/{name}")
        assert set().union(*olds) <= set().union(*news)
        for old, new in zip(olds, news, strict=True):
            for field in (field for field in old if not field.startswith(CLOCKED)):
                close = isinstance(old[field], float) and new[field] == pytest.approx(old[field], rel=1e-3, abs=1e-5)
                assert close or new[field] == old[field], field
    assert runs.distance("finished", "run") < 1e-6 < runs.distance("model", "run") / 100

    first_steps = read(recording / "run/metrics.jsonl")
    assert read("run/metrics.jsonl")[:2] == first_steps  # with their times, so they were not trained again
    assert cli.main(["report", "run"]) == 0


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The options of a released run, as its first command gave them: without those whose defaults have changed."""
    monkeypatch.chdir(shutil.copytree(RECORDINGS[0], tmp_path / "copy"))
    options = Config.from_file("run/run.yaml").to_dict()
    del options["reward"]["clip_range"], options["data"]["truncate"], options["eval"]["split"]
    return Config(**options).updated({"ckpt.load_enable": True})


async def test_a_released_run_keeps_its_old_defaults_over_two_resumes(released):
    for steps in (3, 4):
        await train(released.updated({"train.max_steps": steps, "ckpt.save_steps": 1}))
        used = Config.from_file("run/run.yaml")
        assert (used.reward.clip_range, used.data.truncate, used.eval.split) == ((-10, 10), True, "train")


async def test_rows_that_now_read_differently_start_their_pass_again(released, caplog):
    # That release did not read the column, so its checkpoint is that of these rows too.
    rows = [row | {"system": "hi"} for row in read("prompts.jsonl")]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("others.jsonl").write_text('{"input": "other"}')
    with pytest.raises(CheckpointError, match="other prompts"):
        await train(released.updated({"data.prompt_dataset": "others.jsonl"}))

    await train(released)
    assert "step 2 are kept, and the pass over the data starts again" in caplog.text
    later = [sample for sample in read("run/samples.jsonl") if sample["step"] > 2]
    assert {sample["prompt"] for sample in later} == {f"hi\n\nq {row}:" for row in range(6)}
    assert [line["step"] for line in read("run/metrics.jsonl")] == [1, 2, 3, 4]
