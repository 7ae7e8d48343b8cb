"""The shape of the package."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "async_rlhf").rglob("*.py"))
# Each may import only those after it.
ORDER = [
    *("__main__", "__init__", "cli", "doctor", "trainer", "pool.pool", "serving.tinker", "pool"),
    *("kinds", "live", "run", "loop"),
    *("experience", "progress", "sources", "inputs", "user_files", "compat", "environments", "roles", "batch"),
    *("worker", "cluster", "placement.plan", "checkpoints", "tracking", "compat.flags", "environments.rewards"),
    "serving",
    *("engines", "weight_sync", "data", "models", "text", "model_files", "processes", "config", "placement"),
    *("algorithms", "options", "recipes", "types", "routing", "token_arrays", "tasks", "stopwatch", "periods"),
    *("errors", "tls"),
]


def layer(module):
    parts = module.split(".")
    name = next(name for name in (".".join(parts[:2]), parts[0]) if name in ORDER)
    return ORDER.index(name)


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


def test_only_the_files_of_a_kind_of_run_ask_which_kind_it_is():
    question = re.compile(r"(config|options|self)\.(offline|live\.enable)\b|\b(LiveKind|OfflineKind|RatingSource)\b")
    askers = {str(path.relative_to(ROOT / "async_rlhf")) for path in SOURCES if question.search(path.read_text())}
    own = {"kinds.py", "options/tree.py", "options/live.py", "options/offline.py"}
    assert {name for name in askers if not name.startswith("live/")} == own


def test_every_class_has_a_docstring():
    assert [
        f"{path.relative_to(ROOT)}: {node.name}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ] == []
