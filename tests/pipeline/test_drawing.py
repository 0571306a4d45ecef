import itertools
from xml.etree import ElementTree

import pytest

import refit
from refit.pipeline.graph.graph import SLOTS
from tests.weights import GRAPHS, model

MARKUP = "<script>&\x1b"


class Tap(refit.Stage):
    def __call__(self, chunk: refit.Chunk, record: refit.Record) -> None:
        pass


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_shows_every_node_as_plain_text_in_a_box_of_its_own(name):
    svg = ElementTree.fromstring(refit.graph(f"graph={name}").add(MARKUP, Tap())._repr_svg_())
    assert svg.get("viewBox") == f"0 0 {svg.get('width')} {svg.get('height')}"  # so that a narrow page scales it
    texts = {element.text for element in svg.findall("{*}text")}
    assert {*SLOTS, "Tap", "<script>&\\x1b"} <= texts and ("base" in texts) == (name != "full")
    boxes = [[int(own.get(key)) for key in ("x", "y", "width", "height")] for own in svg.findall("{*}rect[@rx]")]
    assert len(boxes) == len(SLOTS) + 1 + (name != "full")
    for (x, y, width, height), (x2, y2, *_) in itertools.combinations(sorted(boxes), 2):
        assert x + width < x2 or y + height < y2


def test_a_report_shows_its_figures_and_stages_as_plain_text(tmp_path):
    with refit.publisher(f"uri={tmp_path}", graph=refit.graph().add(MARKUP, Tap())) as publisher:
        report = publisher.publish(model())
    cells = {cell.text for cell in ElementTree.fromstring(report._repr_html_()).iter("td")}
    assert {"v1", f"{report.total_bytes:,}", "encode", "upload", "<script>&\\x1b"} <= cells
    sizes = {"total_bytes": 0, "changed_bytes": 0, "wire_bytes": 0, "seconds": 0, "pause_seconds": 0, "wire_seconds": 0}
    html = refit.InstallReport(version="<b>", repaired=("<i>",), **sizes)._repr_html_()
    assert {"<b>", "<i>"} <= {cell.text for cell in ElementTree.fromstring(html).iter("td")}
