import multiprocessing
from collections import Counter

from tests.simulation.run import simulation


def run_seeds(seeds):
    with simulation() as run:
        return [run(seed, steps=300) for seed in seeds]


def test_whoever_reports_a_version_holds_it_and_those_who_are_left_make_progress():
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # another test's thread must not meet the patches
        *runs, again = pool.apply_async(run_seeds, [[*range(6), 2]]).get(280)
    assert again == runs[2], "a seed must give the same run again"
    seen = sum((own.steps + own.notes for own in runs), Counter())
    expected = {"trainer call on several ranks", "generator call on several ranks", "server: follower installs"}
    expected |= {"control plane: start", "relay: start", "floor raised", "progress demanded and made"}
    expected |= {f"operator: {command}" for command in ("rollback", "release", "pin", "gc")}
    expected |= {f"fault: store call {mishap}" for mishap in ("error", "outage", "crash", "stall")}
    expected |= {"versions superseded", "trainer: forget publish_async", "trainer: publish NaN", "operator: pin only"}
    expected |= {"a run began under a hold"}
    assert expected <= seen.keys()
    assert any(kind.startswith("permanent fault") for kind in seen)
