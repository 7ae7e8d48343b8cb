"""Ray dies under a host. Each host is a process of its own, since this one stays connected to the shared Ray."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from async_rlhf.cluster import connection
from async_rlhf.processes.ending import kill_session
from testkit.simulated import Durations, save_simulated_model
from tests.cli.support import launch, read_until

HOST = """
import asyncio, os, sys, psutil
from async_rlhf import Config, Trainer, WorkerError
from testkit.simulated import simulated_cluster

os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"] = "1"  # Ray would end the host after this, in place of 60 s

def trainer(name, cluster=None, **options):
    options |= {"actor.model_name_or_path": sys.argv[1], "ckpt.output_dir": f"{sys.argv[1]}/{name}"}
    options |= {"algo.advantage.estimator": "reinforce", "algo.kl.init_coef": 0, "cluster.device": "cpu"}
    options |= {"rollout.batch_size": 1, "rollout.max_new_tokens": 4}
    cluster = cluster or simulated_cluster()
    return Trainer(Config(**options), prompts=["x"] * 4, reward=lambda sample: 1.0, cluster=cluster)

def kill(name):
    next(each for each in psutil.Process().children(recursive=True) if each.name() == name).kill()

async def rest(run):
    return [step.number async for step in run.steps()]

async def main():
    async with simulated_cluster() as cluster, trainer("a", cluster) as a, trainer("b", cluster) as b:
        for run in a, b:
            await anext(run.steps())
            await run.checkpoint()
            await anext(run.steps())
        kill("gcs_server")
        await asyncio.sleep(4)
        print(await rest(a), await rest(b))
        kill("raylet")  # and leave at once
    async with trainer("c") as c:
        await anext(c.steps())
        kill("raylet")
        try:
            await c.generate(["x"])
            await rest(c)
        except WorkerError as error:
            print(error)
    print("left", psutil.Process().children(recursive=True))

asyncio.run(main())
"""


@pytest.mark.slow
def test_two_runs_roll_back_on_a_new_ray_and_the_host_outlives_every_death(tmp_path):
    with launch("-c", HOST, save_simulated_model(tmp_path, Durations())) as host:
        try:
            out = host.communicate(timeout=240)[0]
        finally:
            host.kill()
    assert host.returncode == 0, out
    assert out.count("Rolling back to step 1. The embedded Ray's GCS died.") == 2, out
    assert all(line in out for line in ("[2, 3, 4] [2, 3, 4]\n", "The embedded Ray's raylet died.\n", "left []\n")), out


DRIVER = """
import sys
from async_rlhf import cli
from async_rlhf.cli import train
from testkit.simulated import simulated_cluster
train.Cluster = simulated_cluster
sys.exit(cli.main(sys.argv[1:]))
"""


def command_line(folder):
    (folder / "prompts.jsonl").write_text('{"input": "x"}\n')
    (folder / "reward.py").write_text("def reward(sample):\n    return 1\n")
    flags = f"""
        train --actor.model_name_or_path {save_simulated_model(folder, Durations(train=0.01))} --cluster.device cpu
        --data.prompt_dataset {folder}/prompts.jsonl --reward.remote_url {folder}/reward.py --reward.workers 1
        --ckpt.output_dir {folder}/run --algo.advantage.estimator reinforce --algo.kl.init_coef 0
        --rollout.max_new_tokens 4 --train.num_episodes 1000000
    """
    return "-c", DRIVER, *flags.split()


def signal_all(roots, *numbers):
    for process in [each for root in map(psutil.Process, roots) for each in (*root.children(recursive=True), root)]:
        for number in numbers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@pytest.mark.slow
def test_sigterm_and_sighup_to_every_process_save_a_checkpoint(tmp_path):
    with launch(*command_line(tmp_path)) as driver:
        try:
            read_until(driver, "step 2/")
            signal_all([driver.pid], signal.SIGHUP, signal.SIGTERM)
            out = driver.communicate(timeout=120)[0]
        finally:
            driver.kill()
    assert driver.returncode in (129, 143) and re.search(r"Saved \S+global_step", out) and "warning" not in out, out


@pytest.mark.slow
def test_sigterm_to_a_joined_ray_too_says_why_nothing_is_saved(tmp_path):
    with tempfile.TemporaryDirectory(prefix="rlhf-", dir="/tmp") as folder:
        Path(folder, "token").write_text(secrets.token_hex(32))
        token = {"RAY_AUTH_TOKEN_PATH": f"{folder}/token"}
        environment = os.environ | connection.loopback_environment(Path(folder)) | {"RAY_TMPDIR": folder} | token
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "tests.ray_nodes"]
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as nodes:
            address = nodes.stdout.readline().strip()
            with launch(*command_line(tmp_path), "--cluster.address", address, **token) as driver:
                try:
                    read_until(driver, "step 2/")
                    signal_all([nodes.pid, driver.pid], signal.SIGTERM)
                    out = driver.communicate(timeout=120)[0]
                finally:
                    driver.kill()
                    kill_session(nodes.pid, timeout=5)
    assert driver.returncode == 1 and "Traceback" not in out, out
    assert out.index("Signal the driver alone") < out.index("No checkpoint could be saved")
