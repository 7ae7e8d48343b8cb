import pytest


@pytest.fixture(autouse=True)
def disk(disk):
    """No plan depends on the room that this machine has."""
    return disk
