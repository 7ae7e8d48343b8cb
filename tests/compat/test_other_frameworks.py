"""Reward files that were written for verl or TRL."""

import asyncio
import itertools
import json
import re
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from async_rlhf import OptionsError, RewardError, train
from async_rlhf.environments.rewards.outcomes import UnusableError, from_error
from async_rlhf.types import Failure, Reward, Sample
from async_rlhf.user_files import reward as reward_file
from testkit import runs
from tests.environments.rewards.support import grader, rewards, samples, write

VERL = "data_source, solution_str, ground_truth, extra_info=None"
NAMES = (f"rewards_{number}.py" for number in itertools.count())


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Loads a file of plain functions in this process, which is quicker than starting a child for each."""
    monkeypatch.setattr(reward_file, "provide_openrlhf", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    return lambda code, group=(): reward_file._load(write(tmp_path / next(NAMES), code)).call(group, list)


def test_only_the_score_of_a_verl_dict_is_the_reward(judge):
    result = '{"score": 1, "acc": True, "length": 40, "pred": "7"}'
    assert judge(f"def compute_score({VERL}): return {result}", samples("7", label="7")) == [
        Reward(1.0, 1.0, {"reward/acc": 1.0, "reward/length": 40.0})
    ]
    [failure] = judge(f"def compute_score({VERL}): return {{'acc': 1}}", samples("7", label="7"))
    assert "must have 'score'" in failure.cause


def test_a_dict_from_our_own_form_still_adds_up_also_beside_other_forms(judge):
    code = f"""
        def compute_score({VERL}): return 5
        def length(completions, **kwargs): return [7]
        def reward(sample): return {{"score": 1, "acc": True}}
    """
    assert rewards(judge(code, samples("7"))) == [2.0]


@pytest.mark.parametrize(
    "code",
    [
        f"def compute_score({VERL}): return solution_str == ground_truth",
        f"def reward_func({VERL}): return solution_str == ground_truth",
        f"def reward({VERL}): return solution_str == ground_truth",
        f"def same(solution_str, ground_truth): ...\ndef mine({VERL}): return solution_str == ground_truth",
        "def compute_score(solution_str, ground_truth, method='strict', score=1): return solution_str == ground_truth",
        "def compute_score(**kwargs): return kwargs['solution_str'] == kwargs['ground_truth']",
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    return [a == b for a, b in zip(solution_strs, ground_truths)]",
        "def reward_func(prompts, completions, answer): return [a == b for a, b in zip(completions, answer)]",
        "def reward(completions, **kwargs): return [a == b for a, b in zip(completions, kwargs['answer'])]",
        "import numpy\ndef f(completions, answer, trainer_state): return numpy.array(completions) == answer",
        "class Same:\n    def __call__(self, completions, answer, **_): return [a == answer[0] for a in completions]\n"
        "same = again = Same()",
        "def reward_func(completions, prompts, labels): return {'rewards': [completions[0] == 'q:' + labels[0]]}",
    ],
)
def test_a_function_is_known_by_its_parameters(judge, code):
    assert rewards(judge(code, samples("7", "8", label="7", columns={"answer": "7"}))) == [1.0, 0.0]


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (f"def a({VERL}): ...\ndef b({VERL}): ...", "compute_score = a"),
        (f"def compute_score({VERL}): ...\ndef f(completions): ...", r"verl \(compute_score\) and for TRL \(f\)"),
        ("def compute_score(data_source, solution_str, ground_truth, alpha): ...", "needs alpha.*defaults"),
        ("def compute_score(text, truth): ...", "needs text, truth.*Rename"),
        ("def a(completions): ...\ndef b(completions): return [x for _ in [1] for x in a(completions)]", r"= \[b\]"),
        ("def reward_func(completions, prompts, labels, **kwargs): ...", "OpenRLHF or for TRL"),
        ("reward_funcs = ['org/reward-model']", "--reward.model_name_or_path"),
        ("def a(completions): ...\nreward_weights = [2]", "needs a list reward_funcs"),
        ("def a(completions): ...\nreward_funcs = [a]\nreward_weights = [1, 2]", "one number for each"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_remedy(judge, code, remedy):
    with pytest.raises(RewardError, match=remedy):
        judge(code)


def test_listed_functions_are_weighted_and_none_means_does_not_apply(judge):
    code = """
        import functools
        def digits(completions, **kwargs): return [int(text) if text.isdigit() else None for text in completions]
        def length(completions, log_metric, log_extra, scale, **kwargs):
            log_metric("calls", 1)
            log_extra("texts", completions)
            return [scale * len(text) or float("nan") for text in completions]
        def unused(completions, **kwargs): raise ValueError
        reward_funcs = [digits, functools.partial(length, scale=2)]
        reward_weights = [1, 0.25]
    """
    both, one, neither = judge(code, samples("12", "abc", ""))
    assert both == Reward(13.0, 13.0, {"calls": 1.0, "reward/digits": 12.0, "reward/length": 4.0})
    assert one == Reward(1.5, 1.5, {"calls": 1.0, "reward/length": 6.0})
    assert "No reward function applies" in neither.cause


def test_a_chat_comes_in_conversational_form(judge):
    code = """
        def f(prompts, completions, completion_ids, **kwargs):
            assert prompts == [[{"role": "user", "content": "q"}]] and "prompt" not in kwargs
            assert completions == [[{"role": "assistant", "content": "7"}]]
            assert completion_ids == [[5, 2]] and type(completion_ids[0][0]) is int
            return [1]
    """
    chat = [{"role": "user", "content": "q"}]
    sample = Sample("<user>q", "7", columns={"prompt": chat}, messages=chat, response_ids=np.array([5, 2]))
    assert rewards(judge(code, [sample])) == [1.0]


ASKED = [{"role": "user", "content": "q"}]
SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    ("columns", "messages", "is_text"),
    [
        ({"input": "q"}, None, True),
        ({"question": "q"}, ASKED, True),
        ({"input": "q", "system": "s"}, [SYSTEM, *ASKED], True),
        ({"prompt": "q", "chosen": ASKED}, ASKED, True),
        ({"prompt": ASKED, "question": "q"}, ASKED, False),
        ({"prompt": np.array([SYSTEM, *ASKED])}, [SYSTEM, *ASKED], False),
        ({"prompt": json.dumps(ASKED)}, ASKED, False),
        ({"conversations": [{"from": "human", "value": "q"}]}, ASKED, False),
    ],
)
def test_the_row_decides_between_strings_and_messages(judge, columns, messages, is_text):
    exchange = ["q", "abc"] if is_text else [messages, [{"role": "assistant", "content": "abc"}]]
    code = f"""
        def f(prompts, completions):  # the length, not the "content"
            assert prompts + completions == {exchange}
            return [len(completions[0])]
    """
    sample = Sample("q" if messages is None else "<user>q", "abc", columns=columns, messages=messages)
    assert rewards(judge(code, [sample])) == [3 if is_text else 1]


@pytest.mark.parametrize("messages", [None, ASKED])
@pytest.mark.parametrize(
    "text", ["c[0]['content']", "c[-1].get('content', '')", "c[0] + c[1:] if c else c", "pickle.loads(pickle.dumps(c))"]
)
def test_a_file_for_chats_that_catches_its_errors_still_judges_text(judge, text, messages):
    code = f"""
        import pickle
        def _length(p, c):
            try:
                return len({text}) + (p[-1]["content"] == "q")
            except Exception:
                return 0
        def f(prompts, completions): return list(map(_length, prompts, completions))
    """
    group = [Sample("q", reply, columns={"input": "q"}, messages=messages) for reply in ("abc", "")]
    assert rewards(judge(code, group)) == [4, 1]


@pytest.mark.parametrize(
    ("prompt", "body", "remedy"),
    [("q", "[m['content'] for m in c]", "write the prompts as chats"), (ASKED, "c.strip()", r'\[0\]\["content"\]')],
)
def test_a_function_for_the_other_form_fails_with_the_remedy(judge, prompt, body, remedy):
    sample = Sample("<user>q", "7", columns={"prompt": prompt}, messages=ASKED)
    with pytest.raises((TypeError, AttributeError)) as caught:
        judge(f"def f(completions): return [len({body}) for c in completions]", [sample])
    assert re.search(remedy, from_error(caught.value, "").cause)


def test_verl_s_objects_may_be_the_text_of_a_table_s_cells(judge):
    code = f"def compute_score({VERL}): return (solution_str == ground_truth) + extra_info['index']"
    columns = {"reward_model": "{'style': 'rule', 'ground_truth': '7'}", "extra_info": '{"index": 10}'}
    assert rewards(judge(code, samples("7", "8", columns=columns))) == [11.0, 10.0]
    with pytest.raises(UnusableError, match=r"no reward_model\.ground_truth"):
        judge(code, samples("7", columns={"reward_model": {"style": "rule"}}))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (f"def compute_score({VERL}): return 0", "--data.label_key"),
        ("def f(completions, solution): ...", r"needs the column 'solution', but the row has \['answer'\]"),
        ("def f(completions): return [1]", "a list of 2 rewards"),
        ("def f(completions): return 1", "a list of 2 rewards"),
        ("def f(completions, trainer_state=None): return [trainer_state.global_step] * 2", "no trainer_state"),
    ],
)
def test_a_call_that_cannot_work_is_no_score(judge, code, cause):
    with pytest.raises(UnusableError, match=cause):
        judge(code, samples("7", "8", columns={"answer": "7"}))


async def test_unlisted_functions_add_up_see_a_whole_group_and_may_be_async(tmp_path, caplog):
    code = """
        import asyncio
        met = asyncio.Barrier(2)

        def shortest(completions, **kwargs):
            asyncio.run(asyncio.sleep(0))  # a plain function may run a loop of its own
            assert "raise" not in completions
            return [text == min(completions, key=len) for text in completions]

        async def ten(completions, **kwargs):
            await met.wait()
            return [10] * len(completions)

        async def hundred(completions, **kwargs):
            await met.wait()
            return [100] * len(completions)
    """
    async with grader(remote_url=write(tmp_path / "trl_rewards.py", code), workers=1, timeout=60) as file:
        groups = samples("aa", "a", "aaa"), samples("raise", "b"), samples("ccc", "cc")
        first, failed, last = await asyncio.gather(*map(file.compute_rewards, groups))
        unsendable = await file.compute_rewards([replace(sample, label=lambda: 0) for sample in groups[2]])
    assert (rewards(first), rewards(failed), rewards(last)) == ([110, 111, 110], [None, None], [110, 111])
    assert "AssertionError" in failed[1].cause
    assert [type(outcome) for outcome in unsendable] == [Failure, Failure]
    assert caplog.text.count("the sum of shortest, ten, hundred") == 1


async def test_such_a_function_is_refused_as_a_python_reward():
    with pytest.raises(OptionsError, match=r"as for TRL or verl.*--reward\.remote_url"):
        async with grader(lambda completions, **kwargs: [0]):
            pass


async def test_a_run_on_verl_rows_with_a_file_of_each_kind(configure, tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"q {row}"}],
            "reward_model": {"style": "rule", "ground_truth": str(row)},
            "extra_info": {"index": 10 * row},
        }
        for row in range(4)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    verl = f"""
        async def compute_score({VERL}):
            return {{"score": int(ground_truth) + extra_info["index"], "acc": data_source == "sums"}}
    """
    trl = """
        def tokens(completions, completion_ids, data_source, **kwargs):
            assert len(completions) == 4 and completions[0][0]["role"] == "assistant"
            return [len(ids) / 8 for ids in completion_ids]
    """
    files = [write(tmp_path / "scores.py", verl), write(tmp_path / "lengths.py", trl)]
    data = {"data.prompt_dataset": str(tmp_path / "train.parquet"), "data.apply_chat_template": True}
    config = configure({**data, "reward.remote_url": ",".join(files), "reward.workers": 1})
    await train(config)
    [metrics], trained = runs.lines(config, "metrics"), runs.lines(config, "samples")
    assert [int(sample["reward"]) for sample in trained] == [11 * row for row in range(4) for _ in range(4)]
    assert metrics["reward/acc"] == 1
    assert metrics["reward/tokens"] == pytest.approx(metrics["response_length"] / 8)
