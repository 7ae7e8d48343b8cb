"""Each of these fails when Ray changes a private name that the package relies on. No Ray is started."""

import inspect
import logging
import os
import subprocess
import sys

import pytest

from async_rlhf.cluster import ray_private

ray = pytest.importorskip("ray")

REREAD = """
import os, ray
from async_rlhf.cluster.ray_private import reread_environment

for number in "1", "2":
    os.environ.update(RAY_AUTH_TOKEN=number * 64, RAY_py_gcs_connect_timeout_s=number)
    reread_environment()
    token = ray._raylet.AuthenticationTokenLoader.instance().get_raw_token()
    print(token == number * 64, ray._config.py_gcs_connect_timeout_s())
"""


def test_the_token_and_the_settings_are_read_again():
    printed = subprocess.check_output([sys.executable, "-c", REREAD], env=os.environ | {"RAY_AUTH_MODE": "token"})
    assert printed.split() == [b"True", b"1", b"True", b"2"]


def test_the_embedded_settings_are_those_that_ray_reads_and_are_undone(monkeypatch):
    constants = ray._private.ray_constants
    monkeypatch.setattr(constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", False)
    with ray_private.embedded_settings(loopback=True):
        assert (constants.ENABLE_RAY_CLUSTER, constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER) == (False, True)
    assert (constants.ENABLE_RAY_CLUSTER, constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER) == (True, False)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services.get_node_ip_address)
    with open(ray._raylet.__file__, "rb") as compiled:
        assert b"RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in compiled.read()


@pytest.mark.parametrize("words", [ray_private.NO_SIGTERM_HANDLER, ray_private.BLOCKING_GET])
def test_the_hidden_warnings_are_still_worded_so(words, monkeypatch):
    worker = ray._private.worker
    assert words in inspect.getsource(worker)
    monkeypatch.setattr(worker.logger, "filters", [])
    ray_private.hide_warning(words)
    assert not worker.logger.filter(logging.makeLogRecord({"msg": f"Using {words} here"}))
    assert worker.logger.filter(logging.makeLogRecord({"msg": "A node has died"}))


def test_ray_takes_a_folder_for_its_files():
    assert '"_temp_dir"' in inspect.getsource(ray.init)


def test_the_settings_that_keep_the_driver_alive_are_those_that_ray_reads():
    with open(ray._raylet.__file__, "rb") as compiled:
        text = compiled.read()
    assert all(name.encode() + b"\0" in text for name in ray_private.survival_environment())


def test_the_names_behind_the_watches_exist():
    assert callable(ray._private.state.next_job_id)
    assert callable(ray._raylet.CoreWorker.get_owner_address) and callable(ray._raylet.InnerGcsClient.check_alive)
    assert isinstance(ray._private.node.Node.node_manager_port, property)
    assert isinstance(ray._private.worker.Worker.current_node_id, property)
