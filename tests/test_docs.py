"""The docs name only what exists, and their examples run."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

from async_rlhf import cli
from async_rlhf.config.names import ALIASES
from async_rlhf.options.tree import OPTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_options_files_and_headings_that_exist(page):
    text = page.read_text()
    sections = {name.split(".")[0] for name in OPTIONS}
    named = {
        name
        for name in re.findall(r"--([a-z]+\.[a-z0-9_.]*[a-z0-9])(?![\w.]*\*)", text)
        if name.split(".")[0] in sections
    }
    assert named <= {*OPTIONS, *ALIASES}
    assert not [path for path in re.findall(r"\bscripts/[\w./-]*\w", text) if not (ROOT / path).exists()]
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_training_commands_in_the_docs_are_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = [block for page in PAGES for block in re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL)]
    commands = re.findall(r"async-rlhf ((?:train|sft|rm|dpo) .*)", "\n".join(blocks).replace("\\\n", " "))
    assert len(commands) >= 4
    for command in commands:
        rest = [] if re.search("--config|--recipe|reward|data.dataset", command) else ["--recipe", "sentiment"]
        assert cli.main([*shlex.split(command, comments=True), *rest, "--dry-run"]) == 0, command


@pytest.mark.parametrize(
    ("page", "output"),
    [
        ("docs/guides/embedding.md", r"(?s)^1 \d.*\n2 \d.* 2\n$"),
        ("docs/background/architecture.md", r"\[2, 4\]"),
        ("docs/guides/own-loss.md", r"^-?\d+\.\d"),
        ("docs/guides/offline.md", r"^0\.6931"),
    ],
)
def test_the_python_examples_run(page, output, tiny_model, ray_address, tmp_path, monkeypatch, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    example = example.replace("distilbert/distilgpt2", tiny_model("gpt2"))
    (tmp_path / "example.py").write_text(example.replace("Config(\n", 'Config(\n    cluster={"address": "inline"},\n'))
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    runpy.run_path("example.py", run_name="__main__")
    assert re.search(output, capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.timeout(900)  # it may have to download distilgpt2
def test_the_readme_example_raises_its_reward_as_it_is_printed(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rewards = [float(reward) for reward in re.findall(r"(?m)^\d+ ([\d.]+)$", done.stdout)]
    assert len(rewards) == 10 and fmean(rewards[-3:]) > 1.25 * fmean(rewards[:2]), rewards
    assert (tmp_path / "runs/python/model.safetensors").exists()
