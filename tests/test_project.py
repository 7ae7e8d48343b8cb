"""The shape of the package, and the examples in its docs."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from async_rlhf import cli
from async_rlhf.config.names import ALIASES
from async_rlhf.options.tree import OPTIONS

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "async_rlhf").rglob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Each may import only those after it.
ORDER = [
    *("__main__", "__init__", "cli", "doctor", "trainer", "run", "roles", "batch", "worker", "cluster"),
    *("placement.plan", "checkpoints", "tracking", "user_files", "compat", "environments", "live.journal", "serving"),
    *("engines", "weight_sync", "data", "models", "text", "model_files", "processes", "config", "placement"),
    *("algorithms", "options", "recipes", "types", "tasks", "stopwatch", "errors", "tls"),
]
# These still import each other.
TOGETHER = dict.fromkeys(("loop", "experience", "sources", "live"), "run")
TOGETHER |= dict.fromkeys(
    ("live.journal", "live.journal_file", "live.feedback", "live.lineage", "live.links"), "serving"
)
TOGETHER |= {"text": "models"}


def layer(module):
    parts = module.split(".")
    name = next(name for name in (".".join(parts[:2]), parts[0]) if name in ORDER or name in TOGETHER)
    return ORDER.index(TOGETHER.get(name, name))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_only_the_cluster_package_imports_ray():
    wrong = []
    for path in SOURCES:
        module = ".".join(path.relative_to(ROOT / "async_rlhf").with_suffix("").parts)
        for top, _, rest in (name.partition(".") for name in imports(path)):
            upwards = top == "async_rlhf" and layer(rest) < layer(module)
            if upwards or (top == "ray" and not module.startswith("cluster.")):
                wrong.append(f"{module} imports {top}.{rest}")
    assert not wrong


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_two_modules_import_each_other():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES}
    edges = {
        (module, name if name in paths else name.rpartition(".")[0])
        for module, path in paths.items()
        for name in imports(path)
    }
    assert [(a, b) for a, b in edges if a < b and (b, a) in edges] == []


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
        ("docs/embedding.md", r"(?s)^1 \d.*\n2 \d.* 2\n$"),
        ("docs/architecture.md", r"\[2, 4\]"),
        ("docs/extending.md", r"^-?\d+\.\d"),
        ("docs/offline.md", r"^0\.6931"),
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
