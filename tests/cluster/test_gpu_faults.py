"""A run whose GPUs torch cannot use stops before it loads a model, and says why."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from async_rlhf import Cluster, PlacementError, train
from async_rlhf.cluster.cluster import Reservations
from async_rlhf.cluster.survey import survey_local
from async_rlhf.models import cuda
from async_rlhf.placement.layout import check_gpus
from async_rlhf.placement.machine import GpuFault, Machine, host_memory
from async_rlhf.worker.model_worker import ModelWorker
from testkit import runs
from tests import nvidia

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the faults are those of a machine without GPUs")

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver."


@pytest.fixture
def torch_for(monkeypatch):
    """Make torch look like a build for this CUDA, which fails to start it with `refusal`, or else starts it."""

    def patch(version, refusal=None, nvml=False):
        def is_available():
            if refusal and not nvml:
                warnings.warn(f"CUDA initialization: {refusal}", stacklevel=1)
            return nvml or not refusal

        def init():
            if refusal:
                raise RuntimeError(refusal)

        monkeypatch.setattr(cuda.Build, "installed", lambda: cuda.Build("2.14.0", version))
        if version:
            monkeypatch.setattr(torch.cuda, "is_available", is_available)
            monkeypatch.setattr(torch.cuda, "init", init)

    return patch


OLD_DRIVER = r"driver 535\.104\.05 is too old\. It runs CUDA 12\.2, .* CUDA 13\.0\. Update the driver to 580 or later"
FAULTS = {
    "old driver": ({"driver": "535.104.05"}, ("13.0", TOO_OLD), OLD_DRIVER),
    "old driver, and torch asks NVML": ({"driver": "535.104.05"}, ("13.0", TOO_OLD, True), OLD_DRIVER),
    "old driver, in other words": ({"driver": "570.1"}, ("13.0", "Error 803"), r"570\.1 is too old.* CUDA 12\.x"),
    "torch for CPUs": ({}, (None,), r"torch 2\.14\.0 is built for CPUs, so .* Install a CUDA build"),
    "no reboot": ({"complaint": nvidia.MISMATCH}, ("13.0", "Error 804"), "version mismatch.* Reboot"),
}


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(fault, device, nvidia_smi, torch_for, configure):
    smi, build, message = FAULTS[fault]
    nvidia_smi(**smi)
    torch_for(*build)
    config = configure({"cluster.device": device})
    with pytest.raises(PlacementError, match=message) as caught:
        check_gpus(config, survey_local(config))
    assert "--cluster.device cpu" in str(caught.value) and "no GPU" not in str(caught.value)
    assert not survey_local(configure()).gpu_faults


@pytest.mark.parametrize(
    ("smi", "visible", "message"),
    [
        ({"complaint": nvidia.NO_DRIVER}, None, "couldn't communicate.* Install NVIDIA's driver"),
        ({"mib": ()}, None, "nvidia-smi lists none"),
        ({}, "", "CUDA_VISIBLE_DEVICES is '', which hides all 2"),
    ],
)
def test_no_gpu_is_a_fault_only_if_one_is_asked_for(
    smi, visible, message, nvidia_smi, torch_for, configure, monkeypatch
):
    nvidia_smi(**smi)
    torch_for("13.0", "No CUDA GPUs are available")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    config = configure({"cluster.device": "cuda"})
    with pytest.raises(PlacementError, match=f"no GPU is visible.*{message}"):
        check_gpus(config, survey_local(config))
    assert not survey_local(configure({"cluster.device": "auto"})).gpu_faults


def test_an_old_driver_is_fine_if_torch_says_so(nvidia_smi, torch_for):
    nvidia_smi(driver="535.104.05")  # as with NVIDIA's compatibility package
    torch_for("13.0")
    assert cuda.find_fault() is None


@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_a_fault_that_only_the_worker_can_see_stops_it(nvidia_smi, torch_for, configure):
    nvidia_smi()
    torch_for("13.0", "Error 802: system not yet initialized")
    assert cuda.find_fault() is None
    with pytest.raises(PlacementError, match=f"On {socket.gethostname()}: .*cannot start CUDA 13.0.*Error 802"):
        ModelWorker("127.0.0.1", configure(), True, None)


def test_the_build_is_read_without_torch_as_torch_gives_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch.version")
    assert cuda.Build.installed() == (torch.__version__, torch.version.cuda, torch.version.hip)


@pytest.mark.parametrize("engine", ["auto", "vllm", "transformers"])
async def test_a_run_stops_before_it_blames_vllm_or_replaces_an_earlier_run(engine, nvidia_smi, torch_for, configure):
    nvidia_smi(driver="535.104.05")
    torch_for("13.0", TOO_OLD)
    config = configure({"cluster.device": "auto", "rollout.engine": engine, "ckpt.overwrite": True})
    with pytest.raises(PlacementError, match=OLD_DRIVER):
        await train(config, prompts=runs.prompts(4), reward=runs.letters)
    assert not Path(config.ckpt.output_dir).exists()


def test_a_faulty_node_stops_only_a_run_that_needs_it(configure, caplog):
    machine = Machine((8, 8), cores=8, gpu_faults=(GpuFault("node2", 8, "it is broken."),))
    joined = {"cluster.device": "auto", "cluster.address": "head:6379", "train.colocate_all": True}
    with pytest.raises(PlacementError, match="On node2: it is broken"):
        check_gpus(configure(joined), machine)
    with caplog.at_level(logging.WARNING):
        check_gpus(configure(joined | {"actor.num_gpus_per_node": 8}), machine)
    assert "On node2" in caplog.text


async def survey(config):
    async with Cluster(config.cluster.address) as cluster:
        return await Reservations(cluster).backend.machine(config)


async def test_a_joined_cluster_gives_its_memory_and_names_its_faulty_nodes(ray_address, nvidia_smi, configure):
    nvidia_smi(driver="470.1", mib=(81559, 40960))
    config = configure({"cluster.device": "auto", "cluster.address": ray_address})
    machine = await survey(config)
    assert (machine.gpus_per_node, machine.gpu_memory, machine.memory) == ((4, 4), 40 << 30, host_memory())
    node = rf"{socket.gethostname()} \(127\.0\.0\.1\)"
    with pytest.raises(PlacementError, match=f"On {node}, {node}: .*(built for CPUs|too old)"):
        check_gpus(config, machine)
    on_cpus = await survey(configure({"cluster.address": ray_address}))
    assert (on_cpus.gpu_memory, on_cpus.memory, on_cpus.gpu_faults) == (None, host_memory(), ())


async def test_a_node_that_does_not_answer_is_left_out(ray_address, nvidia_smi, configure, monkeypatch, caplog):
    nvidia_smi(first="exec sleep 15")
    monkeypatch.setattr("async_rlhf.cluster.ray_backend.SURVEY_TIMEOUT", 0.5)
    machine = await survey(configure({"cluster.device": "auto", "cluster.address": ray_address}))
    assert machine == Machine((4, 4), cores=2, nodes=2)
    assert "gave no answer within 0.5 s" in caplog.text


@pytest.mark.skipif(not (torch.version.cuda and shutil.which("cc")), reason="needs a CUDA build of torch, and cc")
def test_torchs_own_refusal_of_an_old_driver(nvidia_smi, tiny_model, tmp_path):
    """Only the driver's library is a stand-in. CUDA's runtime and torch are real."""
    nvidia_smi(driver="470.256.02")
    source = "int cuDriverGetVersion(int *version) { *version = 11040; return 0; } int cuInit(int _) { return 0; }"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    (tmp_path / "prompts.jsonl").write_text('{"input": "a"}\n')
    options = ["--actor.model_name_or_path", tiny_model(), "--data.prompt_dataset", tmp_path / "prompts.jsonl"]
    options += ["--reward.model_name_or_path", tiny_model(classifier=True, num_labels=1)]
    options += ["--cluster.address", "inline", "--ckpt.output_dir", tmp_path / "run"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    run = subprocess.run([sys.executable, "-m", "async_rlhf", "train", *options], env=environment, capture_output=True)
    expected = f"470.256.02 is too old. It runs CUDA 11.4, and torch {torch.__version__} is built for CUDA "
    assert run.returncode == 1 and expected in run.stderr.decode(), run.stderr
