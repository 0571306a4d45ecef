"""What the tests of the zoo do with an engine, be it a server or an offline LLM."""

CONSTANT = ("rotary_emb", "expert_map", "expert_mask", "q_scale", "k_scale", "v_scale", "prob_scale", "normalizer")


def differing(one, other):
    """The names of the checksums that differ between two states, and "logprobs" if those do."""
    return [name for name in one.keys() | other.keys() if one.get(name) != other.get(name)]


def tour(engine, steps, reloads_well=True, constant=(), reloads=True):
    """Take an engine that has started cold from v2's checkpoint to v1, v2, v3 and back to v2. Gives the last report.

    At v2 it must equal that cold start, and at v1 and v3 its own reload of those checkpoints, if it `reloads_well`.
    All of its checksums must change on the way, so that a tensor which is never written cannot pass.
    """
    cold, seen, reports = engine.state(), [], []
    for version in ("v1", "v2", "v3", "v2"):
        reports.append(engine.update(version))
        seen.append(engine.state())
    assert differing(seen[1], cold) == differing(seen[3], cold) == [], differing(seen[1], cold) + differing(
        seen[3], cold
    )
    assert not any(report.repaired for report in reports), reports
    unchanged = cold.keys() - (set(differing(seen[0], cold)) & set(differing(seen[2], cold)))
    unchanged = [name for name in unchanged if not any(part in name for part in (*CONSTANT, *constant))]
    assert not unchanged, unchanged
    same, other = engine.check("v2"), engine.check("v3")
    assert same.matches or (not same.differing and reports[-1].in_place < 0.5), same  # a check reads no mirror
    assert other.differing and not other.matches
    if reloads:
        _after_the_engines_reloads(engine, steps, seen, cold, reloads_well)
    return min(reports, key=lambda report: report.in_place)


def _after_the_engines_reloads(engine, steps, seen, cold, reloads_well):
    for step, ours in ((steps[0], seen[0]), (steps[2], seen[2])):
        engine.reload(step)  # which leaves a draft model as it was
        wrong = [name for name in differing(engine.state(), ours) if "draft." not in name]
        assert not (wrong and reloads_well), wrong
    assert engine.update("v2").repaired
    assert not (wrong := differing(engine.state(), cold)), wrong
