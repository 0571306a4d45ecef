"""`make bench` on a tiny model. No time is judged here."""

import re
import shlex
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import refit
from refit.pipeline.cli.workloads import Workload
from tests.pipeline.cli.commands import ok, weights
from tests.servers import BUCKET, s3_client
from tests.tools.bench import features, figures, host_cpu
from tests.tools.bench.parts import PARTS, Bench
from tests.tools.bench.targets import Medians, verdicts
from tests.tools.bench.throttle import throttled

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def parts(seaweedfs_endpoint):
    with ExitStack() as stack:
        tiny = Bench(stack, Workload(size=4e6, tensors=4), size=4e6, steps=1)
        tiny.s3 = seaweedfs_endpoint
        names = ("headline", "folder", "checkpoints", "link", "gpu")
        return {name: [row | {"machine": figures.machine("cpu")} for row in PARTS[name](tiny)] for name in names}


def test_every_alternative_arrives_exactly_and_its_bytes_are_counted(parts):
    headline, folder, checkpoints = (Medians(parts[name]) for name in ("headline", "folder", "checkpoints"))
    assert headline("wire_bytes", "ModelExpress") == pytest.approx(headline("xor_bytes"), rel=0.1)
    assert headline("written_bytes") == 2 * headline("wire_bytes")
    for name in ("xor_delta", "ModelExpress"):
        assert headline("written_bytes", name) == pytest.approx(headline("wire_bytes", name) + 4e6 / 64, rel=0.05)
    for name in ("plain torch", "verl"):  # a position of four bytes for each value of two
        assert folder("wire_bytes", name) == pytest.approx(3 * folder("changed_bytes"), rel=0.02)
    for name in ("full", "safetensors", "torch.distributed.checkpoint"):
        assert checkpoints("wire_bytes", name) == pytest.approx(checkpoints("total_bytes"), rel=0.01)


def test_each_target_of_a_part_that_ran_is_met_or_missed(parts):
    def verdict(rows, claim):
        return [line.split("  ")[-1].strip() for line in verdicts(rows).splitlines() if claim in line]

    bloated = [row | {"wire_bytes": 10**6} if row["contender"] == "compact" else row for row in parts["link"]]
    assert verdict(parts, "compact: times fewer bytes") == ["met"]
    assert verdict({"link": bloated}, "compact: times fewer bytes") == ["MISSED"]
    assert verdict(parts, "Ten times the size") == []


def test_a_part_rewrites_its_own_figures_on_every_page_and_no_others(parts, tmp_path):
    blank = "".join(f"Kept.\n<!-- bench:{name} -->\nold\n<!-- /bench -->\n" for name in figures.FIGURES)
    readme, guide = tmp_path / "README.md", tmp_path / "docs/guides/any.md"
    guide.parent.mkdir(parents=True)
    for part, rows in parts.items():
        for page in (readme, guide):
            page.write_text(blank)
        figures.write(part, rows, tmp_path)
        rewritten = {found[2] for found in figures.MARKED.finditer(readme.read_text()) if "\nold\n" not in found[0]}
        assert rewritten == {name for name, (source, _) in figures.FIGURES.items() if source == part}
        assert guide.read_text() == readme.read_text()
        assert readme.read_text().count("Kept.") == len(figures.FIGURES)
    slower = [row | {"seconds": 1 if row["contender"] == "sparse_delta" else 12.34} for row in parts["headline"]]
    figures.write("headline", slower, tmp_path)
    assert "12.3 times as fast" in readme.read_text()
    assert (tmp_path / "docs/images/headline.png").read_bytes()[1:4] == b"PNG"


def test_every_feature_reaches_a_generator_in_this_process_and_one_that_is_a_command(monkeypatch):
    monkeypatch.setattr(features, "IDLE_S", 0.1)
    monkeypatch.setattr(features, "WARM_UP", 1)
    chosen = features.cases(["small"], interfaces=["module"], densities=[0.01])
    chosen += [features.Case("small", "fp8", "iterator"), features.Case("small", "bf16", "command")]
    rows = features.measure(chosen, steps=1)
    assert [features.Case(*map(row.get, features.Case._fields)) for row in rows] == chosen
    for row in rows:
        assert row["stage_seconds"] > 0 and row["seconds"] >= row["generator_seconds"]
        assert row["interface"] == "command" or 0 < row["wire_bytes"] < 0.03 * row["total_bytes"]


def test_checkouts_take_exact_steps_on_the_simulated_device_and_are_compared(monkeypatch):
    monkeypatch.setattr(host_cpu, "WARM_UP", 1)
    rows = host_cpu.measure({host_cpu.NOW: ROOT, host_cpu.EARLIER: ROOT}, steps=1, cases=host_cpu.CASES[:1])
    assert [row["release"] for row in rows] == [host_cpu.NOW, host_cpu.EARLIER]
    rows[0]["added_seconds"], rows[1]["added_seconds"] = 3, 5
    assert verdicts({"host": rows}).split()[-2:] == ["0.60", "MISSED"]


def test_nothing_crosses_the_throttle_faster_than_its_rate(seaweedfs_endpoint):
    data = bytes(range(256)) * 1000
    with throttled(seaweedfs_endpoint, 8e6) as slow, closing(s3_client(slow)) as client:
        start = time.monotonic()
        client.put_object(Bucket=BUCKET, Key="throttled", Body=data)
        assert client.get_object(Bucket=BUCKET, Key="throttled")["Body"].read() == data
        assert time.monotonic() - start > 0.95 * 2 * len(data) / 1e6


def test_every_figure_has_a_place_in_the_docs_and_every_place_a_figure():
    pages = figures.pages(ROOT)
    assert {found[2] for page in pages for found in figures.MARKED.finditer(page.read_text())} == set(figures.FIGURES)
    assert {part for part, _ in figures.FIGURES.values()} == set(PARTS) - {"matrix"}


def test_the_guide_to_experiments_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refit.publisher("uri=runs/run1") as publisher:
        for step in range(10, 60, 10):
            publisher.publish(weights(step), metadata={"step": step})
    names = {"model": weights(0), "accuracy": lambda model: float(model["step"] < 30)}
    guide = (ROOT / "docs/guides/experiments.md").read_text().replace("s3://bucket/", "runs/")
    for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", guide):
        if code.startswith("refit report"):
            assert "Wrote run1.html" in ok(*shlex.split(code)[1:])
        elif language == "sh":
            assert "checked bit for bit" in ok(*shlex.split(code)[1:], "size=1e6", "tensors=4", "steps=1")
        else:
            exec(code, names)
    assert (names["culprit"], names["weights"]["step"]) == ("v3", 40)
    most, less, none = names["curve"].sort_by("wire_bytes_mean")["relative_error_max"].to_pylist()
    assert most > less > none == 0
