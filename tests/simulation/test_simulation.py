from collections import Counter

from tests.simulation.run import simulation

SEEDS = range(6)


def test_whoever_reports_a_version_holds_it_and_those_who_are_left_make_progress():
    with simulation() as run:
        runs = [run(seed, steps=300) for seed in SEEDS]
        assert run(SEEDS[-1], steps=300) == runs[-1], "a seed must give the same run again"
    seen = sum((own.steps + own.notes for own in runs), Counter())
    expected = {"trainer call on several ranks", "generator call on several ranks", "server: follower installs"}
    expected |= {"control plane: start", "relay: start", "generator: install from its follower", "floor raised"}
    expected |= {f"operator: {command}" for command in ("rollback", "release", "pin", "gc")}
    expected |= {f"fault: store call {mishap}" for mishap in ("error", "outage", "crash", "stall")}
    expected |= {"permanent fault: object lost", "progress demanded and made"}
    assert expected <= seen.keys()
