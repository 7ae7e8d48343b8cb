"""The recipes as a user meets them: by name, from any folder, and out of a wheel."""

import base64
import io
import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from PIL import Image

from async_rlhf import Config, OptionsError, cli
from async_rlhf.config import recipes

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.parametrize("name", recipes.names())
def test_a_recipe_its_printed_copy_and_its_run_yaml_agree_in_any_folder(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = Config.from_args(["--recipe", name])
    assert cli.main(["recipes", name]) == 0
    Path("copy.yaml").write_text(capsys.readouterr().out)
    Path("run.yaml").write_text(yaml.safe_dump(config.to_dict()))
    assert Config.from_file("copy.yaml") == config
    assert Config.from_file("run.yaml").to_dict() == config.to_dict()
    for path in (config.data.prompt_dataset, config.eval.dataset, config.train.agent_func_path):
        assert not (path or "").endswith((".jsonl", ".py")) or Path(path).is_file()


def test_flags_and_later_files_override_a_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {max_steps: 3, batch_size: 4}")
    config = Config.from_args(["--train.max_steps", "2", "--recipe=sentiment", "--config", tmp_path / "mine.yaml"])
    assert (config.train.max_steps, config.train.batch_size, config.rollout.batch_size) == (2, 4, 8)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--recipe", "sentimen"], "The recipes are: addition, .*sentiment"),
        (["--recipe", "../recipes/sentiment"], "--config"),
        (["--recipe"], "async-rlhf recipes"),
        (["--recipe", "dapo", "--recipe", "sentiment"], "given twice"),
    ],
)
def test_a_wrong_name_is_refused(argv, message):
    with pytest.raises(OptionsError, match=message):
        Config.from_args(argv)


def test_the_list_and_the_version(capsys):
    assert cli.main(["recipes"]) == 0
    listed = dict(re.findall(r"(?m)^([a-z\d-]+)  +(\w.{20,140}\.)$", capsys.readouterr().out))
    assert list(listed) == recipes.names()
    assert all(f"`{name}`" in (ROOT / "docs" / "guides" / "train.md").read_text() for name in listed)
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"async-rlhf {VERSION}\n"


def test_the_addition_data_is_current_and_no_held_out_sum_is_trained_on():
    files = runpy.run_path(str(ROOT / "scripts" / "generate_addition_data.py"))["render"]()
    assert files == {name: (recipes.FOLDER / "data" / name).read_text() for name in files}
    rows = [json.loads(line) for text in files.values() for line in text.splitlines()]
    terms = [tuple(sorted(map(int, re.findall(r"\d+", row["input"])))) for row in rows]
    assert len(set(terms)) == len(rows) == 600
    assert list(map(sum, terms)) == [row["label"] for row in rows]


def test_the_counting_data_is_current_and_no_held_out_picture_is_trained_on():
    made = runpy.run_path(str(ROOT / "scripts" / "generate_counting_data.py"))["rows"]()
    seen = []
    for name, rows in made.items():
        lines = (recipes.FOLDER / "data" / name).read_text().splitlines()
        for row, (question, answer, picture) in zip(map(json.loads, lines), rows, strict=True):
            seen.append(Image.open(io.BytesIO(base64.b64decode(row["images"]))).tobytes())  # zlib's bytes may vary
            assert (row["input"], row["label"], seen[-1]) == (question, answer, picture.tobytes())
    assert len(set(seen)) == len(seen) > 0


@pytest.mark.slow
def test_a_recipe_trains_from_a_wheel_outside_the_checkout(tiny_model, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # an sdist, and a wheel from that
    [sdist], [wheel] = tmp_path.glob("dist/*.tar.gz"), tmp_path.glob("dist/*.whl")
    with tarfile.open(sdist) as archive:
        for path in ("sentiment.yaml", "data/review-openings.jsonl", "calculator_agent.py"):
            packed = archive.extractfile(f"async_rlhf-{VERSION}/async_rlhf/recipes/{path}").read()
            assert packed == (recipes.FOLDER / path).read_bytes()
        assert f"async_rlhf-{VERSION}/testkit/fake_cuda/guard.cpp" in archive.getnames(), "its tests need testkit"
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist()} == {"async_rlhf", f"async_rlhf-{VERSION}.dist-info"}

    # A path in a .pth file lends this environment's dependencies, without its editable install of the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", "--no-index", wheel)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    command = tmp_path / "venv" / "bin" / "async-rlhf"
    assert run(command, "--version") == f"async-rlhf {VERSION}\n"
    flags = {
        "actor.model_name_or_path": tiny_model("gpt2"),
        "reward.model_name_or_path": tiny_model(classifier=True, num_labels=1),
        "reward.class_label": "null",
        "train.max_steps": 1,
        "cluster.address": "inline",
    }
    run(command, "train", "--recipe", "sentiment", *(f"--{name}={value}" for name, value in flags.items()))
    first = tmp_path / "runs" / "sentiment"
    assert Path(Config.from_file(first / "run.yaml").data.prompt_dataset).is_relative_to(packages)
    run(command, "report", first)
    assert (first / "report.html").exists() and (packages / "async_rlhf/py.typed").exists()
    run(command, "train", "--config", first / "run.yaml", "--ckpt.output_dir", "again")
    assert (first / "model.safetensors").read_bytes() == (tmp_path / "again" / "model.safetensors").read_bytes()
