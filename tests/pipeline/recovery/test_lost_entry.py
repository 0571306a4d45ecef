from contextlib import closing

import pytest

from tests.pipeline.recovery.world import World


@pytest.mark.parametrize("graph", ["xor_delta", "full"])
@pytest.mark.parametrize("lost", [[3], [2, 3], [1, 2, 3]])
def test_the_folders_of_versions_whose_entries_are_lost_do_not_block_the_automatic_names(graph, lost):
    with closing(World(graph)) as world:
        world.advance(world.publisher(), 3)
        for number in lost:
            del world.objects[f"_refit/log/{number:012d}.json"]
        publisher = world.publisher()
        assert [world.advance(publisher).version for _ in range(2)] == ["v4", "v5"]
        world.assert_rebuilds("v4", "v5")
