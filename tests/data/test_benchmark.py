"""The loading benchmark calls the package's insides, so a change to them could break it unseen."""

import pytest

from scripts.benchmarks import prompts


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.csv"])
async def test_the_benchmark_gives_a_row_of_figures(name, tiny_model, tmp_path):
    prompts.write_rows(tmp_path / name, 20)
    row = await prompts.load(tmp_path / name, str(tiny_model()))
    assert len([float(figure) for figure in row.split("|")]) == 5
