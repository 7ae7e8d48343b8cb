import functools
import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from async_rlhf import Config
from async_rlhf.cluster import connection
from async_rlhf.cluster.inline import InlineBackend
from testkit import tiny
from tests.nvidia import write_nvidia_smi
from tests.startup import sitecustomize

# Tiny models gain nothing from threads, and collectives stay on loopback.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# A run gives its workers all cores. Their threads would spin for each other while other tests have those cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Ray gives its workers a low priority, so other tests' processes could starve them.
os.environ.setdefault("RAY_worker_niceness", "0")
# Without an address, Tinker's SDK and cookbook would call their vendor's host.
os.environ.update(TINKER_BASE_URL="http://127.0.0.1:1", TINKER_TELEMETRY="0")
# Many images turn the cache of bytecode off, and then each of the tests' processes compiles all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
STARTUP = os.path.dirname(sitecustomize.__file__)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("gpt2", ...)` is the folder of such a model, built once. It takes `tiny.save_model`'s options."""

    @functools.cache
    def build(kind="llama", **options):
        return tiny.save_model(tmp_path_factory.mktemp(kind), kind, **options)

    return build


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """`vision_model("gemma3")` is the folder of such a model with its processor, built once for each seed."""
    from testkit import vision_models

    return functools.cache(lambda kind, seed=0: vision_models.save(tmp_path_factory.mktemp(kind), kind, seed))


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """A folder that comes first on the PATH of the shared Ray's nodes."""
    return tmp_path_factory.mktemp("programs")


@pytest.fixture
def nvidia_smi(programs, monkeypatch):
    """`nvidia_smi(driver="535.104.05")` puts a stand-in on the PATH of this process and of the shared Ray's nodes."""
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield functools.partial(write_nvidia_smi, programs / "nvidia-smi")
    (programs / "nvidia-smi").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def ray_address(programs):
    """The address of the shared Ray, which this process stays connected to."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    with tempfile.TemporaryDirectory(prefix="rlhf-", dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "token").write_text(secrets.token_hex(32))
        patch.setenv("RAY_AUTH_TOKEN_PATH", f"{folder}/token")
        environment = os.environ | connection.loopback_environment(Path(folder)) | {"RAY_TMPDIR": folder}
        environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
        # The nodes have another home. Without its notes on the models, vLLM would inspect each in a new process.
        environment.setdefault("VLLM_CACHE_ROOT", os.path.expanduser("~/.cache/vllm"))
        command = [sys.executable, "-m", "tests.ray_nodes"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as nodes:
            address = nodes.stdout.readline().strip()
            assert address, "Ray did not start"
            connection.connect(address, forward_logs=False)
            yield address
            connection.disconnect()


@pytest.fixture
def configure(tiny_model, tmp_path):
    """`configure({"train.seed": 1})` is a tiny GRPO run in inline mode, with these changes."""

    def build(changes=(), folder="run"):
        base = {
            "actor.model_name_or_path": tiny_model(),
            "actor.adam.lr": 1e-3,
            "actor.lr_scheduler": "constant",
            "critic.adam.lr": 1e-3,
            "critic.lr_scheduler": "constant",
            "algo.advantage.estimator": "group_norm",
            "rollout.batch_size": 4,
            "rollout.n_samples_per_prompt": 4,
            "rollout.max_new_tokens": 6,
            "data.max_len": 64,
            "data.no_shuffle": True,
            "logger.samples_per_step": -1,
            "ckpt.output_dir": str(tmp_path / folder),
            "cluster.address": "inline",
            "cluster.device": "cpu",
        }
        return Config(**base | dict(changes))

    return build


@pytest.fixture
def offline(tiny_model, tmp_path):
    """`offline("dpo", {"model.beta": 0.5})` is a tiny run in inline mode, with these changes."""

    def build(name, changes=(), folder="run"):
        base = {
            "algo.name": name,
            "model.model_name_or_path": tiny_model(),
            "adam.lr": 1e-3,
            "lr_scheduler": "constant",
            "train.batch_size": 7,
            "train.max_epochs": 1,
            "data.max_len": 64,
            "data.no_shuffle": True,
            "logger.samples_per_step": -1,
            "ckpt.output_dir": str(tmp_path / folder),
            "cluster.address": "inline",
            "cluster.device": "cpu",
        }
        template = {"data.input_template": "{}"} if name in ("sft", "kto") else {}
        return Config(**base).updated(template | dict(changes))

    return build


@pytest.fixture(scope="session")
def simulated_model(tmp_path_factory):
    from testkit.simulated import Durations, save_simulated_model

    return save_simulated_model(tmp_path_factory.mktemp("simulated"), Durations())


@pytest.fixture
def simulate(simulated_model, tmp_path, monkeypatch):
    """Any layout, with all of its workers in this process."""
    from tests.world import WatchedWorker

    machine = InlineBackend.machine

    async def any_layout(self, config):
        return replace(await machine(self, config), inline=False)

    monkeypatch.setattr(InlineBackend, "machine", any_layout)

    def build(world, options):
        monkeypatch.setattr(WatchedWorker, "world", world)
        base = {
            "actor.model_name_or_path": simulated_model,
            "actor.num_gpus_per_node": 1,
            "reward.model_name_or_path": f"{simulated_model}/reward",
            "reward.max_failure_rate": 1,
            "rollout.max_new_tokens": 16,
            "rollout.n_samples_per_prompt": 2,
            "train.max_tokens_per_gpu": 16,
            "logger.samples_per_step": -1,
            "ckpt.output_dir": str(tmp_path),
            "cluster.device": "cpu",
            "cluster.max_restarts": 10_000,
        }
        return Config(**base | options)

    return build


@pytest.fixture(scope="session")
def fake_cuda(tmp_path_factory):
    """`fake_cuda(cases)` gives the calls of each case, by name."""
    import torch

    from testkit.fake_cuda import cases

    if sys.platform != "linux" or torch.version.cuda:
        pytest.skip("needs Linux, and a torch that was built without CUDA")
    folder = tmp_path_factory.mktemp("fake-cuda")
    return lambda named: cases.simulate(named, folder)


@pytest.fixture
def disk(monkeypatch):
    """A disk with room for the plans of large machines. Set `free` for less."""
    usage = SimpleNamespace(free=10**15)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    return usage


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
