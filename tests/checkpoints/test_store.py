import json
import os
import re
from dataclasses import replace

import pytest

from async_rlhf.checkpoints.compatibility import check_resumable
from async_rlhf.checkpoints.store import CheckpointStore
from async_rlhf.errors import CheckpointError
from tests.checkpoints.helpers import crash_points, make_config, no_space, read, run_state, save, write


def names(config):
    return sorted(path.name.removeprefix("global_step") for path in config.checkpoint_dir.iterdir())


def test_the_newest_state_comes_back(tmp_path):
    config = make_config(tmp_path)
    assert CheckpointStore(config).latest() is None
    save(config, 9)
    saved = save(config, 10, best_step=9)
    assert CheckpointStore(config).latest() == saved
    assert (saved.path.name, saved.state.kl_coef, saved.state.best_score) == ("global_step10", 0.13, 0.8)


def test_an_infinite_best_score_survives(tmp_path):
    store, state = CheckpointStore(make_config(tmp_path)), replace(run_state(1), best_score=float("-inf"))
    store.commit(store.begin(1), state)
    assert store.latest().state == state


def test_the_last_and_the_best_are_kept_and_every_export(tmp_path):
    config = make_config(tmp_path, {"ckpt.max_num": 2})
    write(config.checkpoint_dir, {"notes.txt": "mine"})
    for step in range(1, 6):
        write(CheckpointStore(config).export_path(step), {"model.safetensors": "model"})
        save(config, step, best_step=min(step, 2))
    assert names(config) == ["1_hf", "2", "2_hf", "3_hf", "4", "4_hf", "5", "5_hf", "notes.txt"]
    CheckpointStore(config).clear()
    assert names(config) == ["notes.txt"]


@pytest.mark.parametrize(("limit", "kept"), [(1, "15"), (35_000, "145"), (45_000, "1345")])
def test_max_mem_spares_the_newest_the_best_and_the_exports(tmp_path, limit, kept):
    config = make_config(tmp_path, {"ckpt.max_num": 9, "ckpt.max_mem": limit / 2**30})
    for step in range(1, 6):
        write(CheckpointStore(config).export_path(step), {"model.safetensors": "x" * 10_000})
        save(config, step, best_step=1, content="x" * 10_000)
    assert names(config) == sorted([*kept, *(f"{step}_hf" for step in range(1, 6))])


def test_another_trainers_folder_with_a_checkpoints_name_is_not_pruned(tmp_path):
    config = make_config(tmp_path, {"ckpt.max_num": 1})
    write(config.checkpoint_dir, {"global_step1/weights.pt": "mine"})
    save(config, 2)
    assert names(config) == ["1", "2"]


def test_a_rolling_checkpoint_displaces_only_another_rolling_one(tmp_path):
    config = make_config(tmp_path, {"ckpt.max_num": 2})
    store = CheckpointStore(config)
    for step in range(1, 6):
        store.commit(store.begin(step), run_state(step), rolling=step > 2)
    assert names(config) == ["1", "2", "5"]
    store.drop_rolling()
    assert names(config) == ["1", "2"]


@pytest.mark.parametrize("step", [1, 2], ids=["same step", "next step"])
def test_a_crash_at_any_moment_leaves_a_whole_checkpoint(tmp_path, monkeypatch, caplog, step):
    config = make_config(tmp_path / "run", {"ckpt.max_num": 1})
    save(config, 1, content="old")
    found = []
    for copy in crash_points(monkeypatch, tmp_path / "run", lambda: save(config, step, content="newer")):
        after = config.updated({"ckpt.output_dir": str(copy)})
        found.append((CheckpointStore(after).latest().path / "actor/rank0.bin").read_text())
        save(after, 3)
        assert names(after) == ["3"]  # the leftovers are gone
    assert found[0] == "old"
    assert found[-1] == "newer"
    assert not caplog.records


def test_everything_is_flushed_before_the_rename(tmp_path, monkeypatch):
    config, flushed = make_config(tmp_path), []
    path = config.checkpoint_dir / "global_step1"
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append((os.fstat(descriptor).st_ino, path.exists())))
    save(config, 1)
    assert {(entry.stat().st_ino, False) for entry in (path, *path.rglob("*"))} <= set(flushed)
    assert flushed[-1] == (path.parent.stat().st_ino, True)


def test_saves_may_overlap_and_be_aborted(tmp_path):
    config = make_config(tmp_path)
    store = CheckpointStore(config)
    first, second = store.begin(1), store.begin(2)
    assert store.latest() is None
    store.commit(first, run_state(1))
    assert second.is_dir()
    store.abort(second)
    assert names(config) == ["1"]


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    config = make_config(tmp_path, {"ckpt.max_num": 1})
    first = save(config, 1)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(CheckpointError, match="disk is full"):
        save(config, 2)
    assert names(config) == ["1"]
    assert CheckpointStore(config).latest() == first


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("actor/rank0.bin", "wei", "actor/rank0.bin has 3 bytes instead of 7"),
        ("actor/rank0.bin", None, "actor/rank0.bin is missing"),
        ("manifest.json", None, "manifest.json is missing"),
        *(("manifest.json", text, "manifest.json is cut off") for text in ("", '{"form', "[]", '{"format": 1}')),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_previous(tmp_path, caplog, name, text, message):
    def damage(checkpoint):
        (checkpoint.path / name).unlink() if text is None else write(checkpoint.path, {name: text})

    config = make_config(tmp_path)
    first = save(config, 1)
    damage(save(config, 2))
    assert CheckpointStore(config).latest() == first
    assert message in caplog.text
    assert "Using global_step1" in caplog.text
    damage(first)
    with pytest.raises(CheckpointError, match="No whole checkpoint"):
        CheckpointStore(config).latest()


def test_a_damaged_later_checkpoint_does_not_displace_a_whole_one(tmp_path):
    config = make_config(tmp_path, {"ckpt.max_num": 2})
    save(config, 1)
    write(save(config, 9).path, {"actor/rank0.bin": ""})
    save(config, 2)
    assert names(config) == ["1", "2"]


def test_a_newer_format_is_refused_and_never_pruned(tmp_path):
    config = make_config(tmp_path)
    save(config, 1)
    write(config.checkpoint_dir, {"global_step2/manifest.json": '{"format": 2}'})
    with pytest.raises(CheckpointError, match=r"has format 2.*Upgrade"):
        CheckpointStore(config).latest()
    save(config, 3)
    assert "2" in names(config)


@pytest.mark.parametrize("folder", ["_actor/global_step4", "global_step4", "."])
def test_a_deepspeed_checkpoint_is_refused_by_name(tmp_path, folder):
    config = make_config(tmp_path)
    write(config.checkpoint_dir, {f"{folder}/mp_rank_00_model_states.pt": ""})
    with pytest.raises(CheckpointError, match="DeepSpeed"):
        CheckpointStore(config).latest()


def test_the_manifest_holds_no_secret(tmp_path):
    secrets = {"logger.wandb.key": "hunter2", "reward.remote_url": "http://me:hunter2@127.0.0.1/score?key=hunter2"}
    text = read(save(make_config(tmp_path, secrets), 1).path)["manifest.json"]
    assert "hunter2" not in text
    assert json.loads(text)["files"] == {"actor/rank0.bin": 7}


LORA = {"ds.lora.rank": 4, "ds.lora.target_modules": ["q_proj", "v_proj"]}


@pytest.mark.parametrize(
    "changes",
    [
        {"actor.model_name_or_path": "org/other"},
        {"critic.model_name_or_path": "org/other"},
        {"ref.model_name_or_path": "org/other"},
        {"reward.model_name_or_path": "org/other"},
        {"algo.advantage.estimator": "reinforce"},
        {"actor.optim": "muon", "critic.optim": "muon"},
        {"ds.lora.rank": 0},
        {"ds.lora.rank": 8, "ds.lora.alpha": 1, "ds.lora.target_modules": "all-linear"},
        {"train.seed": 1, "train.enable_ema": True},
        {"ckpt.best_metric_key": "eval_math_pass4"},
    ],
)
def test_contradicting_options_are_refused_by_name(tmp_path, changes):
    config = make_config(tmp_path, LORA)
    with pytest.raises(CheckpointError) as refusal:
        check_resumable(save(config, 1, best_step=1), config.updated(changes))
    assert set(re.findall(r"--(\S+) is ", str(refusal.value))) == set(changes)


def test_a_checkpoint_without_training_state_is_refused_by_name(tmp_path):
    config = make_config(tmp_path, {"ckpt.disable_ds": True})
    store = CheckpointStore(config)
    with pytest.raises(CheckpointError, match=r"--ckpt\.disable_ds"):
        check_resumable(store.commit(store.begin(1), run_state(1)), config)


def test_other_options_may_change(tmp_path):
    config = make_config(tmp_path, LORA | {"algo.advantage.estimator": "reinforce"})
    changes = {
        "actor.adam.lr": 0.1,
        "actor.num_gpus_per_node": 2,
        "train.num_episodes": 9,
        "ref.model_name_or_path": "org/model",
        "algo.advantage.estimator": "flash_reinforce",
        "critic.optim": "muon",
        "reward.model_name_or_path": "org/other",
        "ds.lora.target_modules": ["v_proj", "q_proj"],
        "ckpt.best_metric_key": "none",
    }
    check_resumable(save(config, 1), config.updated(changes))


def test_a_models_path_may_be_spelt_another_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    checkpoint = save(make_config("run", {"actor.model_name_or_path": "./model/"}), 1)
    assert checkpoint.path.is_absolute()
    check_resumable(checkpoint, make_config("run", {"actor.model_name_or_path": str(tmp_path / "model")}))
