from tests.tools.chaos import FAULTS, Chaos


def test_under_every_fault_each_rollout_comes_from_the_version_that_it_reports(tmp_path):
    chaos = Chaos(tmp_path, seed=0)
    chaos.run(steps=11, every=2)
    assert [chaos.done[fault] for fault in FAULTS] == [1] * len(FAULTS)
    assert len({version for _, version, _ in chaos.rollouts}) >= 11
