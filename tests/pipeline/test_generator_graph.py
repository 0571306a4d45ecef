"""The generator's side of the graph: its edges, its branches, and stages that wrap the built-in ones."""

import logging
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch.distributed as dist

import refit
from tests.weights import assert_same_bits, blank, cloned, model, step


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The override for a history of two versions, and their weights."""
    uri, old = f"uri={tmp_path_factory.mktemp('history')}", model()
    with refit.publisher(uri) as publisher:
        publisher.publish(old)
        publisher.publish(new := step(cloned(old)))
    return uri, old, new


def test_branches_see_what_is_staged_and_then_what_was_installed(history):
    (uri, old, new), seen = history, []

    def staged(request, route: refit.Route, patch: refit.Patch, entry) -> int:
        seen.append((request.version, entry.number, len(route.legs), {shard.name for shard in request.shards}))
        return patch.changed_bytes

    def installed(staged, outcome: refit.InstallReport):
        seen.append((outcome.version, staged == outcome.changed_bytes > 0, subscriber.version))

    graph = refit.graph().add("staged", staged).add("installed", installed)
    with refit.subscriber(live := cloned(old), uri, graph=graph) as subscriber:
        update = subscriber.stage()
        assert seen == [("v2", 2, 1, {name for name in old if not old[name].equal(new[name])})]
        assert_same_bits(live, old)
        assert {"staged", "installed"} <= set(update.install().metrics["stage"].to_pylist())
    assert seen[1:] == [("v2", True, "v2")]


def test_a_branch_can_refuse_an_update_but_cannot_hide_an_install(history, caplog):
    uri, old, new = history
    with refit.subscriber(live := cloned(old), uri, graph=refit.graph().add("veto", lambda patch: 1 / 0)) as subscriber:
        with pytest.raises(ZeroDivisionError):
            subscriber.sync()
        assert_same_bits(live, old)
    with refit.subscriber(live, uri, graph=refit.graph().add("late", lambda report: 1 / 0)) as subscriber:
        assert subscriber.sync().version == "v2"
    assert_same_bits(live, new)
    assert "v2 is installed, but a branch" in caplog.text and "ZeroDivisionError" in caplog.text


def test_each_side_binds_and_runs_only_its_own_branches(tmp_path):
    roles = []

    class Bound(refit.Stage):
        def bind(self, context):
            roles.append(context.role)
            return self

        def __call__(self, report): ...

    graph = refit.graph().add("bound", Bound()).add("told", lambda entry: roles.append(entry.version))
    with refit.publisher(f"uri={tmp_path}", graph=graph) as publisher:
        publisher.publish(model())
    with refit.subscriber(blank(model()), f"uri={tmp_path}", graph=graph) as subscriber:
        subscriber.sync()
    assert roles == ["v1", "subscriber"]


def test_a_publisher_s_branch_may_have_the_name_of_a_generator_s_port():
    graph = refit.graph().add("report", lambda entry: 1).add("after", lambda report, patch=None: 2)
    assert list(graph.generator_nodes) == ["transfer", "install"]


def test_the_text_and_the_drawing_show_the_same_edges():
    graph = refit.graph().add("watch", lambda patch, report: None)
    edges = {
        (source.partition(".")[0], line.split()[0])
        for line in repr(graph).splitlines()
        for source in re.findall(r"=([\w.]+)", line)
        if source != "draft"
    }
    assert {("index", "transfer"), ("transfer", "install"), ("install", "watch")} <= edges
    svg = ElementTree.fromstring(graph._repr_svg_())
    names = [text.text for text in svg.findall("{*}text[@font-weight]")]
    boxes = [[int(rect.get(key)) for key in ("x", "y", "width")] for rect in svg.findall("{*}rect[@rx]")]
    right = {(x + width, y + 20): name for name, (x, y, width) in zip(names, boxes, strict=True)}
    left = {(x - 6, y + 20): name for name, (x, y, _) in zip(names, boxes, strict=True)}
    arrows = [list(map(int, re.findall(r"\d+", path.get("d")))) for path in svg.findall("{*}path[@fill='none']")]
    assert {(right[tuple(arrow[:2])], left[tuple(arrow[-2:])]) for arrow in arrows} == edges


def collects(patch: list[refit.Patch]) -> None: ...
def encodes(delta: refit.Delta, patch: refit.Patch) -> None: ...
def diffs(chunk: refit.Chunk, request: refit.Request) -> refit.Delta: ...


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda graph: graph.add("x", collects), "collect nothing"),
        (lambda graph: graph.add("x", encodes), "runs on a generator, where the output of diff does not exist"),
        (lambda graph: graph.replace(diff=diffs), "diff runs on the publisher|cycle"),
        (lambda graph: refit.Graph(wiring={"install": {"legs": "index"}}, **graph.stages), "names 'install'"),
    ],
)
def test_a_graph_that_crosses_the_sides_or_rewires_the_install_is_refused(change, phrase):
    with pytest.raises(refit.GraphError, match=phrase):
        change(refit.graph())


def test_a_transfer_stage_that_raises_on_one_rank_stops_all_at_once_and_in_step(history):
    (uri, old, new), store, failures = history, dist.HashStore(), [refit.StoreError("no way")]

    class Failing(refit.Transferer):
        def __call__(self, request):
            if self.context.group.rank == 1 and failures:
                raise failures.pop()
            return super().__call__(request)

    graph = refit.graph().replace(transfer=Failing())

    def rank(subscriber):
        with subscriber:
            with pytest.raises(refit.RefitError, match="no way"):
                subscriber.sync()
            return subscriber.sync().version, subscriber.check().matches

    lives = [cloned(old), cloned(old)]
    ranks = [
        refit.subscriber(lives[n], uri, "timeout_s=30", graph=graph, group=refit.Group(store, n, 2)) for n in (0, 1)
    ]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rank, ranks)) == [("v2", True)] * 2
    assert_same_bits(lives[1], new)


@pytest.mark.parametrize(
    ("page", "printed"), [("write-a-stage", r"(?m)^v3 \d{3,4} bytes$"), ("audit", r"v3 False \{'1.weight': 'v2'\}")]
)
def test_a_guide_runs_as_it_is_printed(page, printed, tmp_path, monkeypatch, capsys):
    text = (Path(__file__).parents[2] / f"docs/guides/{page}.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "guide"})
    assert re.search(printed, capsys.readouterr().out)


def test_each_install_is_logged_and_counted_for_prometheus(history, caplog):
    (uri, old, _), caught = history, caplog.at_level(logging.INFO, "refit")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"

    def scraped(name):
        with closing(HTTPConnection(address, timeout=30)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return float(re.search(rf'(?m)^refit_{name}{{activity="install"}} (.*)', text)[1])

    with caught, refit.subscriber(cloned(old), uri, f"metrics_address={address}") as subscriber:
        first = subscriber.sync("v1")
        update = subscriber.stage()
        assert scraped("lag_versions") == 1
        report = update.install()
        with pytest.raises(refit.ConfigError):
            subscriber.sync("no/name")
        assert [scraped(name) for name in ("lag_versions", "duration_seconds_count", "errors_total")] == [0, 2, 1]
        assert scraped("wire_bytes_total") == first.wire_bytes + report.wire_bytes
    assert f"Installed v2: {report.changed_bytes:,} bytes changed, {report.wire_bytes:,} fetched" in caplog.text
    with pytest.raises(ConnectionRefusedError):
        scraped("lag_versions")
