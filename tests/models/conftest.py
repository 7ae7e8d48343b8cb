import functools

import pytest

from testkit import tiny
from tests.models import support


@pytest.fixture(scope="session")
def model_of(tiny_model, tmp_path_factory):
    """The folder of a model of any kind. Larger weights than usual make attention, and so any fault in it, matter."""

    @functools.cache
    def build(kind):
        if kind in tiny.KINDS:
            return tiny_model(kind, initializer_range=0.06)
        return support.save_other(tmp_path_factory.mktemp(kind), kind)

    return build


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    from tests.models.parallel.test_ranks import group_of

    with group_of(2, tmp_path_factory.mktemp("two")) as run:
        yield run


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    from tests.models.parallel.test_ranks import group_of

    with group_of(4, tmp_path_factory.mktemp("four")) as run:
        yield run
