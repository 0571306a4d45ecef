import pytest

from tests.pipeline.cli.test_demo import demo


@pytest.mark.parametrize("launcher", ["monarch", "ray"])
def test_the_demo_runs_three_exact_generators(capsys, launcher):
    rows = demo(capsys, f"launcher={launcher}", "generators=3", "steps=3")
    assert [row[-1] for row in rows] == ["3 of 3"] * 3
