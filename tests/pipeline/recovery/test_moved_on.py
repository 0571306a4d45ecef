"""A generator whose history has moved on: begun again, or cleaned up."""

import pytest

import refit
from tests.weights import model


@pytest.mark.parametrize(("max_lag", "versions"), [(0, 1), (0, 3), (2, 1), (2, 3), (2, 4)])
def test_max_lag_holds_across_a_history_that_is_begun_again(world, max_lag, versions):
    world.advance(world.publisher(), 3)
    subscriber, live = world.generator("v3")
    with subscriber.follow(max_lag) as follower:
        assert follower.install() is None
        world.objects.clear()
        world.weights, world.truth = model(7), {}
        world.advance(world.publisher(), versions)
        follower.install()
        assert int(subscriber.version[1:]) >= versions - max_lag
        world.assert_holds(subscriber, live, subscriber.version)


def test_a_version_that_clean_up_removed_is_missing_at_once_whatever_its_name(world):
    publisher, (subscriber, _) = world.publisher(every=2, mode="inline"), world.generator(timeout_s=0.05)
    names = ["warm-up", "step-10", "best", "step-20", "step-30", "step-40", "step-50", "step-60"]
    for name in names:
        world.advance(publisher, version=name)
        world.clean(keep=1)
    for name in names[:4]:
        with pytest.raises(refit.MissingError, match=f"{name} is no longer in"):
            subscriber.sync(name)
    with pytest.raises(refit.DeadlineError):
        subscriber.sync("step-70")
