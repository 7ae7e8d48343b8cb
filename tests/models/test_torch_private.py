"""Each of these fails when torch changes a private name that the package relies on."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from async_rlhf.models import torch_private

TIMEOUT = timedelta(seconds=17)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies_as_torch_does():
    x, weight, bias = torch.randn(5, 16), torch.randn(8, 16), torch.randn(8)
    expected = F.linear(x, weight, bias)
    torch.testing.assert_close(torch_private.onednn_linear(x, weight, bias), expected)
    torch.testing.assert_close(torch_private.onednn_packed_linear(weight, bias, rows=64)(x), expected)


def test_parameters_gradients_and_buffers_are_replaced():
    norm = nn.BatchNorm1d(2)
    weight = norm.weight
    weight.grad = torch.ones(2)
    torch_private.replace_tensors(norm, lambda tensor: tensor * 3)
    assert norm.weight is weight, "the optimizer holds it"
    assert weight.tolist() == weight.grad.tolist() == norm.running_var.tolist() == [3, 3]


def test_a_failed_compilation_raises_the_compile_error():
    def broken(graph, inputs):
        raise OSError("no compiler")

    with pytest.raises(torch_private.compile_error(), match="no compiler"):
        torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1))


def test_the_allocator_parses_its_settings():
    with pytest.raises((RuntimeError, ValueError), match="True"):
        torch_private.set_allocator_settings("expandable_segments:maybe")


def test_a_gloo_group_has_the_given_timeout_and_one_device():
    group = torch_private.gloo_group(dist.HashStore(), 0, 1, TIMEOUT, "127.0.0.1")
    group.barrier().wait()
    assert (group.options._timeout, len(group.options._devices)) == (TIMEOUT, 1)


def test_a_serial_gloo_group_has_one_thread_and_a_device_for_each_named_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,lo")
    options = torch_private.serial_gloo_group(dist.HashStore(), 0, 1, TIMEOUT).options
    assert (options._timeout, options._threads, len(options._devices)) == (TIMEOUT, 1, 2)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of torch with NCCL")
def test_nccl_options_take_a_timeout():
    assert torch_private.nccl_options(TIMEOUT)._timeout == TIMEOUT
