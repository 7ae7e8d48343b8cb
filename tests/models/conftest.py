import functools
from contextlib import closing

import pytest

from testkit import tiny
from tests.models import support
from tests.models.parallel.rank_group import RankGroup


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
    with closing(RankGroup(2, tmp_path_factory)) as run:
        yield run


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    with closing(RankGroup(4, tmp_path_factory)) as run:
        yield run
