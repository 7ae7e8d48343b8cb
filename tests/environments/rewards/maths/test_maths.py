import asyncio

import pytest

from async_rlhf.environments.rewards import maths
from async_rlhf.environments.rewards.outcomes import UnusableError
from async_rlhf.types import Sample
from tests.environments.rewards.support import grader, rewards

GSM8K = "She sold 48/2 = <<48/2=24>>24 clips in May.\nThat makes 48+24 = <<48+24=72>>72 clips.\n#### 72"


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    [
        ("48 + 24 = 72, so she sold 72 clips.", GSM8K, 1),
        ("She sold 24 clips.", GSM8K, 0),
        ("It took 3 days.\n#### 72", GSM8K, 1),
        ("#### Step 1\nThe answer is 72.", GSM8K, 1),
        (r"First \boxed{24}, but really \boxed{72}. That took 2 steps.", GSM8K, 1),
        (r"First \boxed{72}, but really \boxed{24}.", GSM8K, 0),
        ("I do not know.", GSM8K, 0),
        ("", GSM8K, 0),
        (r"\boxed{}", GSM8K, 0),
        ("The total is $1250.", "#### 1,250", 1),
        (r"\boxed{\$1,250}", "1250", 1),
        ("The answer is -3", "#### -3", 1),
        ("The answer is 3", "#### -3", 0),
        ("It is 0", 0, 1),
        (r"\boxed{\frac{1}{2}}", 0.5, 1),
        (r"\boxed{0.00002}", 2e-05, 1),
        (r"\boxed{72}", 72.0, 1),
        (r"\boxed{\sqrt{8}}", r"$2\sqrt{2}$", 1),
        (r"\boxed{(x+1)^2}", r"Expanding gives $\boxed{x^2+2x+1}$.", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{4}", ["3", "4"], 1),
    ],
)
def test_answers(response, label, reward):
    assert maths.reward(Sample("1 + 71?", response, label)) == reward


@pytest.mark.parametrize("label", [None, "", " ", [], "#### ", float("nan"), {"answer": 1}, "She sold some 72 clips"])
def test_an_unusable_label_is_not_a_wrong_answer(label):
    with pytest.raises(UnusableError, match=r"--data\.label_key"):
        maths.reward(Sample("q", "72", label))


def test_the_helpers_that_openrlhf_files_import():
    assert maths.last_boxed(r"\boxed{1} and \boxed{\frac{1}{2}} end") == r"\frac{1}{2}"
    assert maths.last_boxed(r"\boxed{\left\{ x \right.}") == r"\left\{ x \right."
    assert maths.last_boxed(r"\boxed{\frac{1}{2}") is None
    assert maths.last_boxed("72") is None
    assert maths.is_equal(r"\dfrac{2}{4}", "0.5") is True
    assert maths.is_equal("71", 72) is False
    assert maths.is_equal(None, "72") is False
    with pytest.raises(UnusableError, match="without a label"):
        maths.is_equal("72", "")


def test_a_file_may_grade_against_plain_words():
    assert maths.is_equal(r"\text{No real solutions}", "no real solutions") is True
    assert maths.is_equal("two real solutions", "no real solutions") is False
    assert maths.is_equal(None, "no real solutions") is False


async def test_a_file_may_grade_in_a_thread():
    assert await asyncio.to_thread(maths.is_equal, r"\frac{3}{12}", "0.25") is True
    assert await asyncio.to_thread(maths.is_equal, r"\frac{5}{12}", "0.25") is False


async def test_the_checker_as_a_grader():
    async with grader(checker="math", workers=1) as checker:
        outcomes = await checker.compute_rewards([Sample("q", "72", GSM8K), Sample("q", "7", GSM8K), Sample("q", "72")])
    assert checker.name == "math"
    assert rewards(outcomes) == [1.0, 0.0, None]
    assert "--data.label_key" in outcomes[2].cause
