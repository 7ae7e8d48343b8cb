"""Each check passes on the real code, and fails when a fault is put into that code."""

import contextlib
import dataclasses
import re
import socket

import pytest
import torch

from async_rlhf import Config
from async_rlhf.doctor import devices, options, system
from async_rlhf.doctor.bench import Bench
from async_rlhf.doctor.checks import CHECKS
from async_rlhf.doctor.child import Checker
from async_rlhf.doctor.supervisor import open_case
from async_rlhf.doctor.worker import DoctorWorker
from async_rlhf.engines.local.engine import TransformersEngine
from async_rlhf.errors import WorkerError
from async_rlhf.models.compute import attention_kernels, attention_trial
from async_rlhf.models.compute.network import Network
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.optimizer import Optimizer
from async_rlhf.models.roles.reference import Reference
from async_rlhf.placement.layout import plan_layout
from async_rlhf.placement.machine import Machine
from async_rlhf.roles.weights.from_actor import ActorWeights
from tests.models.flash import stand_in

BY_NAME = {check.name: check for check in CHECKS}


@pytest.fixture
def examine(tmp_path):
    """`async with examine(options) as check` runs checks by name, in this process."""

    @contextlib.asynccontextmanager
    async def open_checker(changes=(), is_run=False):
        base = {"actor.model_name_or_path": "unused", "ckpt.output_dir": str(tmp_path / "run")}
        config = Config(**base | {"cluster.address": "inline", "cluster.device": "cpu"} | dict(changes))
        with open_case(config, is_run) as case:
            async with contextlib.AsyncExitStack() as stack:
                checker = Checker(case, stack)
                yield lambda name: checker.run(BY_NAME[name])

    return open_checker


def after(patch, owner, name, change):
    """Pass the method's result through `change(self, result)`."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda self, *args, **kwargs: change(self, original(self, *args, **kwargs)))


def refuse(*_, **__):
    raise WorkerError("injected")


def shifted(by):
    return lambda _, scores: [each + by for each in scores]


def no_window(patch):
    original = attention_kernels._attend_stack

    def attend(q, k, v, mask, scoring, causal):
        return original(q, k, v, mask, scoring._replace(window=None), causal)

    patch.setattr(attention_kernels, "_attend_stack", attend)


def wrong_kernel(patch):
    patch.setattr("async_rlhf.doctor.worker.has_flash_attention", lambda *_: True)
    stand_in(patch, "aligned at the start")
    patch.setattr(attention_trial, "kernel_fault", attention_trial.kernel_fault.__wrapped__)


def spoil(network, _):
    next(network.model.parameters()).data.mul_(1.1)


def forget_moments(optimizer, _):
    for moment in torch.utils._pytree.tree_leaves(optimizer.state_dict()):
        if isinstance(moment, torch.Tensor) and moment.dim():
            moment.zero_()


def other_log_probs(patch, engine=TransformersEngine):
    original = engine.generate

    async def generate(self, request):
        return [
            dataclasses.replace(each, arrays=each.arrays | {"log_probs": each.log_probs * 0.9})
            for each in await original(self, request)
        ]

    patch.setattr(engine, "generate", generate)


def only_first_sync(patch):
    original = ActorWeights.give

    async def transfer(self, *args):
        if self.version is None:
            await original(self, *args)
        self.version = self._actor.version

    patch.setattr(ActorWeights, "give", transfer)


FAULTS = [
    ("workers", "matrix product is off", lambda patch: after(patch, torch.Tensor, "cpu", lambda _, t: 2 * t)),
    ("attention", "by segment is off", no_window),
    ("attention", "without the flash kernel.* off by", wrong_kernel),
    (
        "storage",
        "Locks do not hold",
        lambda patch: patch.setattr(devices, "FileLock", lambda *_, **__: contextlib.nullcontext()),
    ),
    (
        "storage",
        "cannot read what the workers wrote",
        lambda patch: patch.setattr(DoctorWorker, "exchange_files", lambda *_: None),
    ),
    ("precision", "The actor's log-probs are off", lambda patch: after(patch, Actor, "forward", shifted(0.01))),
    ("precision", "reference's log-probs are off", lambda patch: after(patch, Reference, "forward", shifted(0.01))),
    ("update", "norm is off", lambda patch: after(patch, Optimizer, "step", lambda _, r: (r[0], r[1] / 2))),
    (
        "update",
        "effect on the log-probs is off",
        lambda patch: after(patch, Actor, "optim_step", lambda a, r: spoil(a.network, r) or r),
    ),
    ("offload", "After an offload", lambda patch: after(patch, Network, "offload", spoil)),
    ("offload", "update's effect", lambda patch: after(patch, Optimizer, "offload", forget_moments)),
    ("offload", "actor's weights stayed", lambda patch: patch.setattr(DoctorWorker, "_allocated", lambda _: 2**30)),
    ("checkpoint", "After a resume", lambda patch: after(patch, Optimizer, "load_state_dict", forget_moments)),
    ("compile", "injected.*C\\+\\+ compiler", lambda patch: patch.setattr(torch, "compile", refuse)),
    ("transformers", "engine's log-probs are off", other_log_probs),
    ("sync colocated", "does not learn", lambda patch: patch.setattr(Actor, "optim_step", lambda *_: {})),
    ("sync apart", "After 3 steps, the engine's log-probs are off", only_first_sync),
]


@pytest.mark.parametrize(("name", "message", "inject"), FAULTS, ids=[f"{name}: {text}" for name, text, _ in FAULTS])
async def test_a_fault_fails_its_check_with_a_remedy(name, message, inject, examine, monkeypatch):
    inject(monkeypatch)
    async with examine({"ds.enable_sleep": True, "train.compile": True}) as check:
        status, text = await check(name)
    assert status == "FAIL" and re.search(message, text, re.DOTALL), text
    assert text.endswith(BY_NAME[name].remedy)


OTHER_PATHS = {"cluster.cpu_dtype": "bf16", "ds.lora.rank": 64, "reward.model_name_or_path": "unused"}
NF4 = {"ds.lora.rank": 4, "ds.load_in_4bit": True}


@pytest.mark.parametrize("changes", [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in (OTHER_PATHS, NF4))])
async def test_without_faults_all_that_applies_passes(changes, examine):
    async with examine({"ds.enable_sleep": True} | changes) as check:
        results = {name: await check(name) for name in BY_NAME}
    assert not [result for result in results.values() if result.status == "FAIL"]
    skipped = {name for name, result in results.items() if result.status == "skip"}
    assert skipped == {"cluster", "driver", "versions", "collectives", "sharding", "compile", "vllm", "sleep"}


async def test_a_first_sync_that_fails_is_not_blamed_on_the_engine(examine, monkeypatch):
    monkeypatch.setattr(ActorWeights, "give", refuse)
    async with examine() as check:
        assert [(await check(name)).status for name in ("transformers", "sync colocated")] == ["skip", "FAIL"]


async def test_what_a_run_cannot_have_fails_with_the_runs_own_message(examine, tmp_path, nvidia_smi):
    nvidia_smi(mib=())
    (tmp_path / "file").touch()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for name, changes, message in [
            (
                "cluster",
                {"cluster.address": f"127.0.0.1:{unused.getsockname()[1]}"},
                "Nothing answers|already uses|not installed",
            ),
            ("driver", {"cluster.device": "cuda"}, "no GPU is visible"),
            ("layout", {"cluster.device": "cuda"}, "no GPU is visible"),
            ("storage", {"ckpt.path": str(tmp_path / "file/checkpoints")}, "Not a directory"),
        ]:
            async with examine(changes) as check:
                status, text = await check(name)
            assert status == "FAIL" and re.search(message, text), text


@pytest.mark.parametrize(("is_run", "status"), [(False, "skip"), (True, "FAIL")])
async def test_a_missing_package_fails_only_a_run_that_needs_it(is_run, status, examine, nvidia_smi, monkeypatch):
    nvidia_smi()
    monkeypatch.setattr("async_rlhf.models.cuda.find_fault", lambda: None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    find_spec = options.importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name, *rest: None if name in ("ray", "vllm") else find_spec(name, *rest)
    )
    async with examine({"cluster.address": None, "cluster.device": "auto"}, is_run) as check:
        for name in ("cluster", "vllm"):
            result = await check(name)
            assert result.status == status and "not installed" in result.text


@pytest.mark.parametrize("recipe", ["ppo-8b", "dapo", "grpo-70b", "grpo-30b-a3b"])
@pytest.mark.parametrize("failed", [None, *options.FALLBACKS])
def test_the_tiny_run_has_a_recipes_layout_and_none_of_its_files(recipe, failed, tmp_path, monkeypatch):
    monkeypatch.setattr(options, "is_installed", lambda _: True)
    user = Config.from_args(["--recipe", recipe, "--logger.wandb.key", "true", "--ckpt.path", tmp_path / "theirs"])
    with open_case(user, True) as case:
        case.failed.add(failed)
        tiny = options.tiny_config(case, tmp_path / "tiny")
    assert tiny.checkpoint_dir.is_relative_to(tmp_path / "tiny")
    assert not (tiny.logger.wandb.key or tiny.data.prompt_dataset or tiny.eval.dataset or tiny.reward.remote_url)
    if not failed:
        machine = Machine((8,) * 8, cores=8)
        assert plan_layout(tiny, machine) == plan_layout(user, machine)


def test_the_tiny_run_replays_routing_only_if_the_users_does(tmp_path):
    for flags in ([], ["--actor.no_routing_replay"]):
        with open_case(Config.from_args(["--recipe", "grpo-30b-a3b", *flags]), True) as case:
            assert options.tiny_config(case, tmp_path).replays_routing == (not flags)


@pytest.mark.slow
async def test_faults_between_nodes(examine, ray_address, monkeypatch):
    monkeypatch.setattr(Bench, "worker_class", "tests.doctor.faulty:faulty_worker")
    monkeypatch.setattr(system, "versions", lambda: "torch 1.0")
    async with examine({"cluster.address": ray_address}) as check:
        for name, message in [
            ("versions", "the driver: torch 1.0\n"),
            ("sharding", "holds 100% of the weights"),
            ("collectives", "rank 0. broadcast gave wrong numbers"),
            ("storage", f"The node {socket.gethostname()} cannot use what the driver has made"),
        ]:
            status, text = await check(name)
            assert status == "FAIL" and message in text, text


SPLIT = {"ds.expert_parallel_size": 2, "actor.num_gpus_per_node": 2, "train.colocate_all": True}


@pytest.mark.slow
async def test_split_experts_pass_in_16_bits_and_their_faults_fail(examine, ray_address, monkeypatch):
    monkeypatch.setattr(Bench, "worker_class", "tests.doctor.faulty:worker_with_faulty_trades")
    async with examine(SPLIT | {"cluster.address": ray_address, "cluster.cpu_dtype": "bf16"}) as check:
        results = {name: await check(name) for name in ("collectives", "sharding", "precision", "update")}
        assert all(result.status == "ok" for result in results.values()), results
        assert "2 ranks split each layer's experts" in results["sharding"].text
        for name, message in [
            ("collectives", "all_to_all gave wrong numbers"),
            ("sharding", "not split over 2 ranks"),
            ("update", "is off by"),
        ]:
            status, text = await check(name)
            assert status == "FAIL" and message in text, text


@pytest.mark.vllm
async def test_vllm_passes_and_each_of_its_checks_can_fail(examine, monkeypatch):
    from async_rlhf.engines.vllm.engine import VllmEngine

    names = ("vllm", "sync colocated", "sleep")
    async with examine({"rollout.engine": "vllm"}) as check:
        results = [await check(name) for name in names]
        assert [result.status for result in results] == ["ok"] * 3, results
        with monkeypatch.context() as patch:
            patch.setattr(DoctorWorker, "gpu_memory", lambda _: (2**30, 80 * 2**30))
            assert "freed 0.0 GiB of the 20.0" in (await check("sleep")).text
        other_log_probs(monkeypatch, VllmEngine)
        assert [(await check(name)).status for name in names] == ["FAIL"] * 3
