import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import anyio
import psutil
import pytest

from async_rlhf.environments.rewards import open_graders
from async_rlhf.errors import OptionsError, RewardError
from async_rlhf.types import Reward, Sample
from tests.environments.rewards.support import alive, configure, grader, rewards, samples, until, write

MOODY = """
    import os, re, subprocess, time
    from pathlib import Path

    def reward(sample):
        if sample.response == "stuck":
            helper = subprocess.Popen(["sleep", "600"])
            Path(__file__ + ".new").write_text(f"{os.getpid()} {helper.pid}")
            os.rename(__file__ + ".new", __file__ + ".pids")
            re.match("(a*)*b", "a" * 100)  # holds the interpreter's lock
        if sample.response == "crash":
            os._exit(3)
        if sample.response == "slow":
            time.sleep(0.1)
        return 1 / len(sample.response) and os.getpid()
"""


@pytest.fixture
def moody(tmp_path):
    return write(tmp_path / "moody.py", MOODY)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


async def stuck_pids(moody):
    await until(lambda: os.path.exists(moody + ".pids"))
    with open(moody + ".pids") as file:
        return [int(pid) for pid in file.read().split()]


async def test_a_file_in_openrlhfs_form(tmp_path, capfd):
    write(tmp_path / "sibling.py", "BONUS = 0.5")
    code = """
        import signal
        import numpy as np
        from openrlhf.utils import extract_boxed_answer
        from openrlhf.utils.logging_utils import init_logger
        from sibling import BONUS

        def reward_func(q, p, l, **kwargs):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)  # needs the main thread
            print("called with", q, p, l)
            init_logger(__name__).info("logged")
            right = np.array([extract_boxed_answer(q[0]) == "7"])
            return {"rewards": right + BONUS, "scores": right, "extra_logs": {"calls": len(q)}}
    """
    batch = [Sample("q:", r"\boxed{7}", {"n": 7}, raw_response=r"\boxed{7}</s>"), Sample("q:", "no")]
    async with grader(remote_url=write(tmp_path / "reward.py", code)) as file:
        assert file.name == "file"
        assert await file.compute_rewards(batch) == [Reward(1.5, 1.0, {"calls": 1.0}), Reward(0.5, 0.0, {"calls": 1.0})]
    printed = capfd.readouterr().out
    assert r"called with ['q:\\boxed{7}</s>'] ['q:'] [{'n': 7}]" in printed.splitlines()
    assert "['q:no']" in printed
    assert "['']" in printed
    assert "logged" in printed
    assert "openrlhf" not in sys.modules


async def test_a_files_process_imports_the_agents_classes_only_when_it_asks_for_them(tmp_path):
    code = """
        import sys
        assert "async_rlhf.config" not in sys.modules
        from openrlhf.utils.agent import *

        def reward(sample):
            return float(issubclass(MultiTurnAgentExecutor, AgentExecutorBase))
    """
    async with grader(remote_url=write(tmp_path / "reward.py", code)) as file:
        assert rewards(await file.compute_rewards(samples("a"))) == [1.0]


async def test_a_native_async_file_keeps_its_loop_and_gets_to_exit_cleanly(tmp_path):
    code = """
        import asyncio, atexit, pathlib
        loops = set()
        atexit.register(pathlib.Path(__file__).with_name("exited").touch)

        async def reward(sample):
            loops.add(asyncio.get_running_loop())
            return {"loops": len(loops), "level": sample.columns["level"]}
    """
    async with grader(remote_url=write(tmp_path / "random.py", code), workers=1) as file:
        outcomes = await file.compute_rewards(samples("a", "b", columns={"level": 2}))
        locks = threading.Lock(), multiprocessing.Lock()  # a TypeError and a RuntimeError
        unsendable = await file.compute_rewards([Sample("q:", "a", lock) for lock in locks])
    assert outcomes == [Reward(3.0, 3.0, {"reward/loops": 1.0, "reward/level": 2.0})] * 2
    assert all("picklable" in failure.cause for failure in unsendable)
    assert (tmp_path / "exited").exists()


async def test_after_a_stuck_call_a_crash_or_an_error_the_next_is_scored(moody):
    async with grader(remote_url=moody, workers=1, timeout=1) as file:
        first, stuck, second, crash, third, error, fourth = await file.compute_rewards(
            samples("a", "stuck", "a", "crash", "a", "", "a")
        )
        pids = await stuck_pids(moody)
        await until(lambda: not any(map(alive, pids)))
    assert "--reward.timeout" in stuck.cause
    assert "exited with code 3" in crash.cause
    assert "moody.py" in error.cause
    assert "ZeroDivisionError" in error.cause
    assert first.reward != second.reward != third.reward == fourth.reward


async def test_queueing_does_not_count_against_the_deadline(moody):
    async with grader(remote_url=moody, workers=1, timeout=0.5) as file:
        outcomes = await asyncio.gather(*(file.compute_rewards(samples("slow")) for _ in range(20)))
    assert None not in rewards(outcome for (outcome,) in outcomes)


async def test_a_cancelled_call_does_not_hold_up_the_next(moody):
    async with grader(remote_url=moody, workers=1) as file:
        judging = asyncio.create_task(file.compute_rewards(samples("stuck")))
        worker, _ = await stuck_pids(moody)
        judging.cancel()
        assert rewards(await file.compute_rewards(samples("a"))) not in ([None], [worker])
        assert judging.cancelled()


async def test_anyio_cancellation_leaves_no_process(moody):
    async def work():
        async with grader(remote_url=moody) as file:
            await file.compute_rewards(samples("stuck"))

    async with anyio.create_task_group() as group:
        group.start_soon(work)
        worker, _ = await stuck_pids(moody)
        group.cancel_scope.cancel()
    assert not alive(worker)


async def test_it_may_be_left_from_another_task_and_errors_stay_themselves(moody):
    opening = open_graders(configure(reward={"remote_url": moody, "workers": 1}))
    await asyncio.create_task(opening.__aenter__())
    error = KeyError("the host's")
    assert not await asyncio.create_task(opening.__aexit__(KeyError, error, None))


async def test_workers_ignore_ctrl_c_and_die_with_a_killed_driver(moody, tmp_path):
    code = f"""
        import asyncio, signal
        from tests.environments.rewards.support import rewards, samples, grader

        async def main():
            interrupted = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)
            async with grader(remote_url={moody!r}, workers=1) as file:
                print(rewards(await file.compute_rewards(samples("a"))), flush=True)
                await interrupted.wait()
                print(rewards(await file.compute_rewards(samples("a"))), flush=True)
                await file.compute_rewards(samples("stuck"))

        asyncio.run(main())  # with no guard on __name__
    """
    command = [sys.executable, write(tmp_path / "host.py", code)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, env=environment) as driver:
        try:
            before = driver.stdout.readline()
            os.killpg(driver.pid, signal.SIGINT)
            assert driver.stdout.readline() == before != b"[None]\n"
            pids = await stuck_pids(moody)
        finally:
            driver.kill()
    await until(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def reward(:", r"SyntaxError.*line 1"),
        ("x = 1\nimport no_such_package", r"No module named 'no_such_package' \(line 2\)"),
        ("def score(sample): ...", r"must define reward\(sample\) or reward_func"),
        ("def reward_func(queries, prompts): ...", r"cannot be called as reward_func"),
        ("import os; os._exit(5)", "exited with code 5"),
    ],
)
async def test_a_broken_file_is_a_short_error_at_the_start(tmp_path, code, message):
    with pytest.raises(RewardError, match=rf"broken\.py cannot be loaded: .*{message}") as caught:
        async with grader(remote_url=write(tmp_path / "broken.py", code), workers=1):
            pass
    assert "\n" not in str(caught.value)


async def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(OptionsError, match=r"--reward.remote_url.*absent\.py"):
        async with grader(remote_url=str(tmp_path / "absent.py")):
            pass


async def test_several_files_go_by_their_stems_and_an_agent_file_overrides_those_without_a_weight(tmp_path, caplog):
    files = ",".join(write(tmp_path / f"{name}.py", "def reward(sample): return 1") for name in ("style", "facts"))
    options = {"remote_url": files, "workers": 1}
    async with open_graders(configure(reward=options), len) as sources:
        assert [each.name for each in sources] == ["function", "style", "facts"]
    config = configure(reward={**options, "weights": {"facts": 2}}, train={"agent_func_path": "agent.py"})
    async with open_graders(config) as sources:
        assert [each.name for each in sources] == ["facts"]
    assert "--reward.weights style=1" in caplog.text


async def test_a_file_outlives_stop_signals_and_can_still_terminate_its_own_processes(tmp_path):
    code = """
        import multiprocessing, os, signal, subprocess, time

        def reward(sample):
            for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
                os.killpg(0, number)
            program = subprocess.Popen(["sleep", "600"])
            fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            fork.start()
            program.terminate(), fork.terminate(), fork.join()
            return program.wait() + fork.exitcode
    """
    async with grader(remote_url=write(tmp_path / "reward.py", code), workers=1) as file:
        assert rewards(await file.compute_rewards(samples("a"))) == [-30]
        process = file._children[0]._process
        assert process._guard.poll() is None and process._child.poll() is None
