from tests.pipeline.recovery.machine import KINDS, run


def test_a_generator_holds_exactly_the_version_that_it_reports_whatever_fails():
    seen = run(steps=2500, seed=0)
    expected = {*KINDS, "rollback", "conflict", "floor raised", "snapshot read", "install undone"}
    expected |= {f"{when} {call}" for when in ("before", "after") for call in ("put", "get", "list", "read_into")}
    assert expected <= seen.keys()
