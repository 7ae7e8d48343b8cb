"""Picks the evaluated prompts that the report shows, with a reply from before and one from after."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from async_rlhf.tracking import files
from async_rlhf.tracking.comparison import Comparison
from async_rlhf.tracking.report.run import Excerpt, excerpt

_SPREAD = 6
_DROPS = 3


@dataclass(frozen=True)
class ShownPrompt:
    """An evaluated prompt, with its replies before and after training."""

    row: int
    replies: list[tuple[str, Excerpt, list[float]]]  # for each evaluation: its title, one reply, and all rewards


def pick_examples(folder: Path, comparison: Comparison) -> dict[str, list[ShownPrompt]]:
    """The prompts to show, by heading. The first are picked by position alone, which is unbiased."""
    changes = comparison.changes()
    rows = list(changes or comparison.after.rewards)
    spread = list(dict.fromkeys(rows[i * len(rows) // _SPREAD] for i in range(_SPREAD)))
    drops = sorted((row for row in changes if changes[row] < 0 and row not in spread), key=changes.__getitem__)
    picked = {"Prompts from across the set": spread, "Others that lost the most": drops[:_DROPS]}

    means = {
        (each.step, row): fmean(each.rewards[row])
        for each in comparison.evaluations
        for row in (*spread, *drops[:_DROPS])
        if row in each.rewards
    }
    typical: dict[tuple[int, int], Excerpt] = {}  # the reply whose reward is nearest to its prompt's mean
    for sample in files.read_samples(folder / files.EVAL_SAMPLES):
        key = sample["step"], sample["row"]
        judged = key in means and "response" in sample and sample["reward"] is not None
        if judged and (
            key not in typical or abs(sample["reward"] - means[key]) < abs((typical[key].reward or 0) - means[key])
        ):
            typical[key] = excerpt(folder, sample)

    def example(row: int) -> ShownPrompt:
        shown = [each for each in comparison.evaluations if (each.step, row) in typical]
        return ShownPrompt(row, [(each.title, typical[each.step, row], each.rewards[row]) for each in shown])

    examples = {heading: [e for e in map(example, rows) if e.replies] for heading, rows in picked.items()}
    return {heading: found for heading, found in examples.items() if found}
