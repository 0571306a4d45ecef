import pytest

from tests.interrupts import first_visits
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
        places = [at for name in files for at in first_visits(lines, f"pipeline/publishing/{name}.py")]
        assert len(places) > 15
        for at in places:
            sweep.attempt(error, at)
