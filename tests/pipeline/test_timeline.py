import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import refit
from refit.pipeline.runtime.report import Timeline
from tests.weights import blank, model, step


def test_both_sides_of_a_run_share_one_timeline(tmp_path):
    path, weights = tmp_path / "new folder" / "run=1.json", model()
    overrides = f"uri={tmp_path}/store", f"trace={path}"
    with refit.publisher(*overrides) as publisher, refit.subscriber(blank(weights), *overrides) as subscriber:
        for _ in range(2):
            published, installed = publisher.publish(step(weights)), subscriber.sync()
        events = json.loads(path.read_text())  # while both are still open
    sides = {own["args"]["name"].split()[0]: own["pid"] for own in events if own["name"] == "process_name"}
    spans = {}
    for side, report in (("publisher", published), ("subscriber", installed)):
        spans[side], *calls = [e for e in events if e.get("pid") == sides[side] and e["args"].get("version") == "v2"]
        assert spans[side]["args"]["wire_bytes"] == report.wire_bytes
        assert [call["name"] for call in calls] == report.events["stage"].to_pylist()
        assert all(0 <= call["ts"] - spans[side]["ts"] <= spans[side]["dur"] for call in calls)
    assert spans["publisher"]["ts"] < spans["subscriber"]["ts"]


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: Timeline(tmp_path / "trace.json", str(number)), range(100)))
    events = json.loads((tmp_path / "trace.json").read_text())
    assert sorted(int(event["args"]["name"]) for event in events[1:]) == list(range(100))


def test_another_file_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "config.json").write_text("[\n1\n]\n")
    with pytest.raises(refit.ConfigError, match="is not a trace"):
        refit.publisher(f"uri={tmp_path}/store", f"trace={tmp_path}/config.json")
    assert (tmp_path / "config.json").read_text() == "[\n1\n]\n"


def test_a_trace_that_can_no_longer_be_written_does_not_fail_the_step(tmp_path, caplog):
    with refit.publisher(f"uri={tmp_path}/store", f"trace={tmp_path}/trace.json") as publisher:
        (tmp_path / "trace.json").unlink()
        (tmp_path / "trace.json").mkdir()
        assert publisher.publish(model()).version == "v1"
    assert "v1 is not in" in caplog.text
