import functools
import os

import pytest

from tests import tiny

# Tiny models gain nothing from threads, and collectives stay on loopback.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("gpt2", ...)` is the folder of such a model, built once. It takes `tiny.save_model`'s options."""

    @functools.cache
    def build(kind="llama", **options):
        return tiny.save_model(tmp_path_factory.mktemp(kind), kind, **options)

    return build


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
