import asyncio
import contextlib
from dataclasses import replace

import pytest

from async_rlhf.environments.agents import EpisodeOver, open_agent
from async_rlhf.errors import OptionsError, WorkerLostError
from async_rlhf.types import Reward
from testkit import tiny
from tests.environments.agents.support import SAMPLING, Script, make_prompt
from tests.environments.rewards.support import configure, until


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer(add_bos=True)


@pytest.fixture
def play(tokenizer):
    async def play(agent, generate, *, max_len=64, sampling=SAMPLING, index=0, **options):
        async with open_agent(configure(agent=options), tokenizer, max_len, agent) as runner:
            prompt = make_prompt(tokenizer, "q:", label="7", columns={"tool": "xy"})
            tasks = asyncio.all_tasks()
            try:
                return await runner.run(prompt, index, sampling, generate)
            finally:
                assert asyncio.all_tasks() <= tasks

    return play


async def two_turns(episode):
    await episode.generate(stop="b", max_new_tokens=5)
    await episode.observe(episode.columns["tool"])
    reply = await episode.generate()
    return {"right": reply.text == episode.label, "bonus": 1}


async def endless(episode):
    while True:
        await episode.generate()
        await episode.observe("xx")


async def test_sampled_ids_are_kept_and_tool_tokens_are_masked(play, tokenizer):
    a, b, x, y, seven = tokenizer.convert_tokens_to_ids(list("abxy7"))
    assert tokenizer.encode("ab", add_special_tokens=False) != [a, b]
    script = Script(tokenizer, "ab", "7</s>")
    played = await play(two_turns, script)
    trajectory, sample = played.trajectory, played.sample
    assert trajectory.last.prompt_ids.tolist() == tokenizer.encode("q:")
    assert trajectory.last.response_ids.tolist() == [a, b, x, y, seven, tiny.EOS]
    assert trajectory.last.action_mask.tolist() == [True, True, False, False, True, True]
    assert trajectory.log_probs.tolist() == [-3, -4, -7, -8]
    assert trajectory.array("versions").tolist() == [0, 0, 1, 1]
    assert (sample.prompt, sample.response, sample.raw_response) == ("q:", "abxy7", "abxy7</s>")
    assert (sample.label, sample.truncated) == ("7", False)
    assert played.outcomes.get("agent") == Reward(2.0, 2.0, {"reward/right": 1.0, "reward/bonus": 1.0})
    first, second = script.requests
    assert (first.sampling.stop, first.sampling.max_new_tokens) == (("b",), 5)
    assert (second.sampling.stop, second.sampling.max_new_tokens) == ((), 64 - 7)
    assert second.prompt_ids.tolist() == [*tokenizer.encode("q:"), a, b, x, y]


async def test_every_turn_of_every_sample_has_its_own_seed(play, tokenizer):
    script = Script(tokenizer, "a")
    for index in (0, 1):
        await play(two_turns, script, index=index)
    prompt = make_prompt(tokenizer, "q:")
    assert [request.seeds for request in script.requests] == [(prompt.seed(42, i, t),) for i in (0, 1) for t in (0, 1)]


async def test_early_observations_join_the_prompt_and_late_ones_are_left_out(play, tokenizer):
    async def agent(episode):
        await episode.observe(tokenizer.convert_tokens_to_ids(["x"]))
        await episode.generate()
        await episode.observe("yy")

    played = await play(agent, Script(tokenizer, "c</s>"))
    assert played.trajectory.last.prompt_ids.tolist() == tokenizer.encode("q:x")
    assert (played.sample.prompt, played.sample.response, played.outcomes.get("agent")) == ("<s>q:x", "c", None)


@pytest.mark.parametrize(
    ("limits", "response"),
    [({"max_turns": 2}, "cccxxccc"), ({"max_len": 10}, "cccxxcc"), ({"max_len": 7}, "ccc")],
)
async def test_running_out_truncates_and_is_no_failure(play, tokenizer, limits, response):
    async def careful(episode):
        while not episode.over:
            await episode.generate()
            await episode.observe("xx")
        assert not (episode.turns_left and episode.tokens_left)
        return -1

    for agent, outcome in [(endless, None), (careful, Reward(-1.0, -1.0))]:
        script = Script(tokenizer, "ccc")
        played = await play(agent, script, sampling=replace(SAMPLING, min_new_tokens=3), **limits)
        assert (played.sample.raw_response, played.sample.truncated, played.outcomes.get("agent")) == (
            response,
            True,
            outcome,
        )
        assert all(r.sampling.min_new_tokens <= r.sampling.max_new_tokens for r in script.requests)


async def test_finishing_on_the_last_turn_is_not_truncation(play, tokenizer):
    assert not (await play(two_turns, Script(tokenizer, "a"), max_turns=2)).sample.truncated


async def test_the_deadline_counts_the_agents_time_and_not_the_generators(play, tokenizer):
    async def stuck(episode):
        await episode.generate()
        await asyncio.Event().wait()

    async def stubborn(episode):
        while True:
            with contextlib.suppress(EpisodeOver):
                await episode.generate()

    assert (await play(two_turns, Script(tokenizer, "a", delay=0.4), timeout=0.5)).outcomes["agent"].reward == 1
    for agent in (stuck, stubborn):
        assert "--agent.timeout" in (await play(agent, Script(tokenizer, "a"), timeout=0.1)).cause


async def test_the_generators_error_is_raised_even_if_the_agent_swallows_it(play, tokenizer):
    async def agent(episode):
        for _ in range(3):
            with contextlib.suppress(BaseException):
                await episode.generate()
        return 1

    script = Script(tokenizer, "a", WorkerLostError("the engine died"))
    with pytest.raises(WorkerLostError, match="the engine died"):
        await play(agent, script)
    assert len(script.requests) == 2


async def test_cancelling_ends_the_agent_and_its_request(play, tokenizer):
    script = Script(tokenizer, "a", delay=60)
    playing = asyncio.create_task(play(endless, script))
    await until(lambda: script.in_flight)
    playing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await playing
    assert not script.in_flight


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (lambda episode: episode.columns["absent"], "KeyError: 'absent'"),
        (lambda episode: 1.0, "async def agent"),
        (lambda episode: episode.observe("x"), "before anything was generated"),
        (lambda episode: episode.observe([64]), "from 0 to 63"),
        (lambda episode: episode.observe([1.5]), "integers"),
        (lambda episode: episode.generate(max_new_tokens=0), "not valid"),
        (lambda episode: episode.generate(stop=""), "not valid"),
        (lambda episode: asyncio.gather(episode.generate(), episode.generate()), "one sequence"),
    ],
)
async def test_an_agents_mistake_is_a_failure(play, tokenizer, agent, cause):
    assert cause in (await play(agent, Script(tokenizer, "a"))).cause


async def test_a_run_has_only_one_agent(tokenizer):
    with pytest.raises(OptionsError, match="one agent"):
        async with open_agent(configure(train={"agent_func_path": "agent.py"}), tokenizer, 64, endless):
            pass
