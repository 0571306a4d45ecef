import pytest

from refit.pipeline.errors import ConfigError
from refit.pipeline.launch.mesh import Shape
from refit.pipeline.launch.replica import Supervision


def test_the_ranks_of_a_replica_may_be_any_dimension():
    shape = Shape({"shard": 2, "host": 3}, within="shard")
    assert shape.replicas() == [{"host": 0}, {"host": 1}, {"host": 2}]
    assert shape.inner == {"shard": 2}


def test_growth_adds_whole_rows_under_new_indices():
    shape = Shape({"zone": 1, "replica": 2, "tp": 4})
    assert shape.grow(1) == [{"zone": 1, "replica": 0}, {"zone": 1, "replica": 1}]
    with pytest.raises(ConfigError, match="no dimension to grow along"):
        Shape({"tp": 2}).grow(1)


@pytest.mark.parametrize(
    ("index", "chosen"),
    [(0, {0}), (-1, {3}), (slice(1, None), {1, 2, 3}), (slice(0, 4, 2), {0, 2}), ([3, 1], {1, 3}), (range(2), {0, 1})],
)
def test_an_index_selects_as_in_python(index, chosen):
    assert Shape({"replica": 4}).select("replica", index) == chosen


@pytest.mark.parametrize("index", [4, -5, slice(0, 9), slice(2, 2), slice(0, 2, 0), [], [0, 7], "0", 1.0, None])
def test_an_index_that_does_not_fit_is_refused_not_clipped(index):
    with pytest.raises(ConfigError, match="'replica' has size 4"):
        Shape({"replica": 4}).select("replica", index)


@pytest.mark.parametrize("size", [0, -1, 1.5, "2", True, None])
def test_a_bad_size_is_named(size):
    with pytest.raises(ConfigError, match="dimension 'tp'"):
        Shape({"replica": 1, "tp": size})


def test_within_must_name_a_dimension():
    with pytest.raises(ConfigError, match="no dimension 'gpus'"):
        Shape({"replica": 2, "tp": 2}, within="gpus")


@pytest.mark.parametrize("seconds", [0, -1, float("inf"), float("nan"), None])
def test_supervision_needs_finite_deadlines(seconds):
    with pytest.raises(ConfigError, match="frozen_after_s"):
        Supervision(frozen_after_s=seconds)
