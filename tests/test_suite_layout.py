"""Where tests and their support code lie, and what they import."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# What no module of each folder may import.
FORBIDDEN = {
    "async_rlhf": {"tests", "testkit", "scripts"},
    "testkit": {"tests", "scripts"},
    "scripts": {"tests"},
    "tests": {"scripts"},
}


def imports(folder):
    """Each file of the folder, with each dotted name that it imports, as a list of parts."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                start = [*(path.relative_to(ROOT).parts[:-level] if level else ()), *(module or "").split(".")]
                for alias in node.names:
                    yield path.relative_to(ROOT), [*filter(None, start), *alias.name.split(".")]


def test_each_folder_of_tests_is_named_as_a_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (ROOT / "async_rlhf" / folder).is_dir()} == {"released"}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_tests_and_scripts_share_code_only_through_testkit(folder):
    assert [f"{path}: {'.'.join(name)}" for path, name in imports(folder) if name[0] in FORBIDDEN[folder]] == []


def test_no_test_module_is_imported():
    assert [
        f"{path}: {'.'.join(name)}"
        for path, name in imports("tests")
        if name[0] == "tests" and any(part.startswith("test_") for part in name)
    ] == []
