from contextlib import closing

import pytest

from tests.pipeline.recovery.world import World
from tests.weights import DELTA_GRAPHS, GRAPHS


@pytest.fixture
def world():
    with closing(World()) as world:
        yield world


@pytest.fixture(params=GRAPHS)
def any_world(request):
    with closing(World(request.param)) as world:
        yield world


@pytest.fixture(params=DELTA_GRAPHS)
def delta_world(request):
    with closing(World(request.param)) as world:
        yield world
