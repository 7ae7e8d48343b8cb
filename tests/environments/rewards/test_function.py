import asyncio
import functools
import subprocess
import sys
import threading
import time

import pytest
import uvloop

from async_rlhf.environments.failures import FailureWatch
from async_rlhf.errors import OptionsError, RewardError
from tests.environments.rewards.support import grader, rewards, samples, until


async def on_loop(loop, sample):
    await asyncio.sleep(0)
    return asyncio.get_running_loop() is loop


class Client:
    def __init__(self, loop):
        self.loop = loop

    async def __call__(self, sample):
        return await on_loop(self.loop, sample)


@pytest.mark.parametrize(
    "make",
    [
        lambda loop: functools.partial(on_loop, loop),
        Client,
        lambda loop: functools.partial(Client(loop)),
        lambda loop: lambda sample: on_loop(loop, sample),
    ],
)
async def test_async_rewards_run_on_the_callers_loop_throughout(make):
    async with grader(make(asyncio.get_running_loop())) as function:
        assert function.name == "function"
        for _ in range(3):
            assert rewards(await function.compute_rewards(samples("a", "b"))) == [1.0, 1.0]
        assert await function.compute_rewards([]) == []


async def test_the_loop_goes_on_while_a_plain_reward_blocks():
    entered, released = threading.Event(), threading.Event()

    def reward(sample):
        entered.set()
        return released.wait(30)

    async with grader(reward) as function:
        judging = asyncio.create_task(function.compute_rewards(samples("a")))
        await until(entered.is_set)
        released.set()
        assert rewards(await judging) == [1.0]


async def async_number(sample):
    return int(sample.response)


@pytest.mark.parametrize("reward", [lambda sample: int(sample.response), async_number])
async def test_overlapping_calls_keep_their_order(reward):
    batches = [range(start, start + size) for start, size in enumerate([1, 500, 8, 70] * 5)]
    async with grader(reward) as function:
        results = await asyncio.gather(*(function.compute_rewards(samples(*map(str, batch))) for batch in batches))
    assert [rewards(outcomes) for outcomes in results] == [list(batch) for batch in batches]


async def test_plain_rewards_run_side_by_side_up_to_the_limit():
    barrier = threading.Barrier(4, timeout=30)
    threads = set()

    def reward(sample):
        threads.add(threading.get_ident())
        barrier.wait()
        return 1

    async with grader(reward, max_concurrency=4) as function:
        results = await asyncio.gather(*(function.compute_rewards(samples("a")) for _ in range(12)))
    assert [rewards(outcomes) for outcomes in results] == [[1.0]] * 12
    assert len(threads) == 4
    await until(lambda: not threads & {thread.ident for thread in threading.enumerate()})


@pytest.mark.parametrize("plain", [True, False])
async def test_a_stuck_call_fails_and_queueing_does_not_count(plain):
    release = threading.Event()

    def blocking(sample):
        release.wait(60 if sample.response == "stuck" else 0.05)
        return 1

    async def waiting(sample):
        await asyncio.sleep(60 if sample.response == "stuck" else 0.05)
        return 1

    async with grader(blocking if plain else waiting, timeout=0.5, max_concurrency=1) as function:
        outcomes = await function.compute_rewards(samples("stuck", *"a" * 12))
    release.set()
    assert rewards(outcomes) == [None] + [1.0] * 12
    assert "0.5 s" in outcomes[0].cause
    assert "--reward.timeout" in outcomes[0].cause


@pytest.mark.parametrize("error", [KeyError, TimeoutError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("plain", [True, False])
async def test_errors_are_failures_with_their_traceback(error, plain):
    def judge_badly(sample):
        raise error("its own")

    async def wrapped(sample):
        judge_badly(sample)

    async with grader(judge_badly if plain else wrapped) as function:
        outcomes = await function.compute_rewards(samples("a", "b"))
    with pytest.raises(RewardError, match=rf"(?s)Traceback.*judge_badly.*{error.__name__}"):
        FailureWatch(0.25, 2).record(outcomes)


@pytest.mark.parametrize(
    ("function", "label", "hinted"),
    [
        (lambda sample: float(sample.label), None, True),
        (lambda sample: float(sample.label), "seven", False),
        (lambda sample: float(sample.response), None, False),
    ],
)
async def test_a_missing_label_is_pointed_out_only_to_a_function_that_reads_it(function, label, hinted):
    async with grader(function) as judge:
        [failure] = await judge.compute_rewards(samples("a", label=label))
    assert ("--data.label_key" in failure.cause) == hinted


async def test_a_burst_of_groups_fills_every_slot_without_a_task_for_each_sample():
    started, release = [], asyncio.Event()

    async def reward(sample):
        started.append(sample)
        await release.wait()
        return 1

    async with grader(reward, max_concurrency=4) as function:
        burst = asyncio.gather(*(function.compute_rewards(samples(*"abcdefgh")) for _ in range(100)))
        await until(lambda: len(started) == 4)
        assert len(asyncio.all_tasks()) < 150
        release.set()
        await burst
    assert len(started) == 800


async def test_cancelling_ends_the_calls_in_flight():
    running = set()

    async def reward(sample):
        running.add(sample.response)
        try:
            await asyncio.Event().wait()
        finally:
            running.remove(sample.response)

    async with grader(reward, max_concurrency=2) as function:
        judging = asyncio.create_task(function.compute_rewards(samples(*"abcd")))
        await until(lambda: len(running) == 2)
        judging.cancel()
        with pytest.raises(asyncio.CancelledError):
            await judging
        assert not running


async def test_cancelling_drops_the_calls_that_wait_for_a_thread():
    seen, release = [], threading.Event()

    def reward(sample):
        seen.append(sample.response)
        return release.wait(30)

    async with grader(reward, max_concurrency=1) as function:
        judging = asyncio.create_task(function.compute_rewards(samples(*"abc")))
        await until(lambda: seen)
        judging.cancel()
        release.set()
        assert rewards(await function.compute_rewards(samples("z"))) == [1.0]
    assert seen == ["a", "z"]


@pytest.mark.parametrize("reward", ["reward.py", lambda queries, prompts, labels: 0])
async def test_a_function_of_the_wrong_form_is_refused_at_the_start(reward):
    with pytest.raises(OptionsError, match="function of one sample"):
        async with grader(reward):
            pass


def test_it_works_under_uvloop_off_the_main_thread(tmp_path):
    (tmp_path / "length.py").write_text("def reward(sample): return len(sample.response)")
    results = []

    async def main():
        async with grader(lambda sample: time.sleep(0.01) or 1) as function:
            results.extend(await function.compute_rewards(samples("a")))
        async with grader(remote_url=str(tmp_path / "length.py"), workers=1) as file:
            results.extend(await file.compute_rewards(samples("abc")))

    thread = threading.Thread(target=lambda: uvloop.run(main()))
    thread.start()
    thread.join()
    assert rewards(results) == [1.0, 3.0]


def test_a_stuck_thread_does_not_block_exit_and_nothing_heavy_is_imported():
    code = """
import asyncio, sys, threading
import async_rlhf.environments.agents
from tests.environments.rewards.support import rewards, samples, grader

async def main():
    async with grader(lambda sample: threading.Event().wait(), timeout=0.05) as function:
        print(rewards(await function.compute_rewards(samples("a"))))

asyncio.run(main())
print({"torch", "transformers", "httpx", "aiohttp", "sympy", "openrlhf"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True)
    assert result.stdout.split() == ["[None]", "set()"]


async def test_a_function_that_catches_its_cancellation_gives_no_score():
    calls = []

    async def lenient(sample):
        calls.append(sample.response)
        try:
            await asyncio.Event().wait()
        except BaseException:
            return 0.0

    async with grader(lenient, timeout=0.01) as function:
        assert "--reward.timeout" in (await function.compute_rewards(samples("late")))[0].cause
    async with grader(lenient, max_concurrency=1) as function:
        judging = asyncio.create_task(function.compute_rewards(samples("first", "second")))
        await until(lambda: "first" in calls)
        judging.cancel()
        await asyncio.wait([judging], timeout=30)
    assert judging.cancelled()
    assert calls == ["late", "first"]


async def test_a_failure_in_the_functions_task_group_is_not_taken_for_a_cancellation():
    async def divide(sample):
        return 1 / len(sample.response)

    async def grouped(sample):
        async with asyncio.TaskGroup() as group:  # before Python 3.13, a failure leaves its task marked as cancelling
            part = group.create_task(divide(sample))
        return part.result()

    async with grader(grouped, max_concurrency=1) as function:
        assert rewards(await function.compute_rewards(samples("", "a"))) == [None, 1.0]
