import pytest

from tests.tools.publish_sweep import Sweep


@pytest.mark.parametrize(
    ("way", "error", "files"),
    [
        ("publish", KeyboardInterrupt, ["publisher", "base"]),
        ("staged", MemoryError, ["publisher", "chain"]),
        ("async", KeyboardInterrupt, ["publisher"]),
    ],
)
def test_an_exception_at_any_line_damages_nothing_and_the_next_call_works(way, error, files):
    with Sweep(way, workers=1) as sweep:
        lines = sweep.attempt()
        for line in dict.fromkeys(lines):
            if line.startswith(tuple(f"pipeline/publishing/{name}.py" for name in files)):
                sweep.attempt(error, line)
        assert sweep.raised > 15
