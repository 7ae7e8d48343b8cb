"""Faults to put into a simulation, each of which one check must find."""

from unittest import mock

import torch

from async_rlhf.algorithms.actions import ActionLayout
from async_rlhf.models.compute.network import Network
from async_rlhf.models.device import Device
from async_rlhf.models.roles.optimizer import Optimizer
from async_rlhf.worker.sync import WorkerSync


def _after(owner, name, action):
    """`action(self, result)` follows the method, and may replace its result."""
    method = getattr(owner, name)

    def changed(self, *args, **kwargs):
        result = method(self, *args, **kwargs)
        replaced = action(self, result)
        return result if replaced is None else replaced

    return mock.patch.object(owner, name, changed)


def advantages_on_the_host():
    return _after(ActionLayout, "join", lambda _, values: values.cpu())


def weights_not_restored():
    return mock.patch.object(Network, "restore", lambda _: None)


def sync_per_token():
    def read(_, values):
        for index in range(0, len(values), 1024):
            values[index].item()

    return _after(ActionLayout, "join", read)


def sync_per_parameter():
    def read(optimizer, _):
        for parameter in optimizer.parameters().values():
            bool(parameter.isfinite().all())

    return _after(Optimizer, "step", read)


def frozen_weights_copied_back():
    return _after(Network, "restore", lambda network, _: network._offloader.weights_changed())


def optimizer_left_on_the_gpu():
    return mock.patch.object(Optimizer, "offload", lambda _: None)


def cache_not_emptied():
    return mock.patch.object(Device, "empty_cache", lambda _: None)


def engine_wakes_beside_the_update():
    return mock.patch.object(WorkerSync, "prepare", lambda _: None)


def logits_kept_whole():
    def keep(network, _):
        network.logits = torch.empty(16192, network.model.config.vocab_size, device="cuda")

    return _after(Network, "run", keep)
