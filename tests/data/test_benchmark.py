"""The loading benchmark calls the package's insides, so a change to them could break it unseen."""

import pytest

from tests.cli.support import launch


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_the_benchmark_gives_rows_of_figures(kind, tiny_model):
    arguments = "--rows", "200", "--format", kind, "--tokenizer", tiny_model()
    with launch("-m", "scripts.benchmarks.prompts", *arguments) as benchmark:
        out = benchmark.communicate(timeout=240)[0]
    assert benchmark.returncode == 0, out
    rows = [line.strip("|").split("|") for line in out.splitlines() if line.startswith("| 20")]
    assert [len(list(map(float, row))) for row in rows] == [6, 6]
