import shutil
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    """The plans are for large machines, whatever room this one has."""
    usage = SimpleNamespace(free=10**15)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    return usage
