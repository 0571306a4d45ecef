"""The page of `refit report`, in a real headless Chromium.

At 70,000 tensors it has been drawn from 24 stored versions, and is drawn here from made-up counts for 10,000.
"""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from selenium.webdriver import ActionChains, Chrome, ChromeOptions, ChromeService
from selenium.webdriver.common.by import By

import refit
from refit.pipeline.geometry.tensors import Schema
from refit.pipeline.reading.changes import TensorChanges
from refit.pipeline.reading.page import draw
from tests.pipeline.cli.commands import ok, publish

FLAGS = [
    *("--headless", "--disable-gpu", "--no-first-run", "--window-size=1200,1500", "--remote-debugging-pipe"),
    # Nothing may leave this machine.
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
HOSTILE = [
    "</script><script>document.title='hacked'</script>",
    "<img src=x onerror=\"document.title='hacked'\">",
    "<!--<script> __DATA__ ${1} &amp; '\" \\",
    "__proto__",
]


@pytest.fixture(scope="module")
def browser():
    options = ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS:
        options.add_argument(flag)
    with Chrome(options, ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def show(browser, path):
    """The page's text, once it has drawn itself with no error and nothing wider than the window."""
    browser.get(path.as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    return browser.execute_script("return document.querySelector('main')?.textContent")


def point_at(browser, chart, fraction=0.5):
    """The tooltip, with the pointer at that fraction of the chart's width, half way down."""
    svg = browser.find_element(By.CSS_SELECTOR, f'svg[aria-label="{chart}"]')
    ActionChains(browser, 0).move_to_element_with_offset(svg, int(svg.size["width"] * (fraction - 0.5)), -8).perform()
    return browser.find_element(By.ID, "tip").text


def test_hostile_names_and_metadata_stay_text_in_a_file_and_in_a_notebook(browser, tmp_path):
    uri, weights = tmp_path / "<b>run&'", {name: torch.zeros(100) for name in [*HOSTILE, "w" * 5000, "a\u202e\nb"]}
    with refit.publisher({"uri": uri}) as publisher:
        for step in range(4):
            for tensor in weights.values():
                tensor[:step] += 1
            metadata = dict(zip(HOSTILE, [step / 2, *HOSTILE[:3]], strict=True))
            metadata |= {"nan": float("nan"), "huge": 10**400, "nested": {"a": [step]}, "far": (-1) ** step * 1e299}
            publisher.publish(weights, f"{HOSTILE[1]}{step}", metadata=metadata)
    refit.rollback({"uri": uri}, version=f"{HOSTILE[1]}1")
    ok("report", f"uri={uri}", f"out={tmp_path / 'page.html'}")
    text = show(browser, tmp_path / "page.html")
    assert all(name in text for name in [*HOSTILE, str(uri), r"a\u{202e}\u{a}b"])
    assert f"A rollback holds followers at {HOSTILE[1]}1." in text and "NaN" not in text
    tip = point_at(browser, "Change by layer", 0.9)
    assert all(words in tip for words in [": 3%", f"{HOSTILE[1]}3", f"__proto__: {HOSTILE[2]}"])
    assert browser.title.startswith("Refit report") and not browser.find_elements(By.CSS_SELECTOR, "img, main script")

    with refit.history({"uri": uri}) as history:
        (tmp_path / "cell.html").write_text(f'<meta charset="utf-8">{history.report()._repr_html_()}')
    show(browser, tmp_path / "cell.html")
    browser.switch_to.frame(0)
    assert browser.execute_script("return document.querySelector('main').textContent") == text


@pytest.mark.parametrize(("graph", "versions"), [("sparse_delta", 1), ("full", 3), ("audit", 3)])
def test_a_history_with_little_to_show_still_has_a_page(browser, tmp_path, graph, versions):
    publish(tmp_path / "run", range(versions), f"graph={graph}")
    ok("report", f"uri={tmp_path / 'run'}", f"out={tmp_path / 'page.html'}")
    text = show(browser, tmp_path / "page.html")
    assert f"v1 to v{versions}" in text and "NaN" not in text and "undefined" not in text


def test_70000_tensors_by_10000_versions_stay_readable(browser, tmp_path):
    """Such a history would take terabytes, so its entries and counts are made up here, from one real entry."""
    kinds = [f"mlp.experts.{expert}.{part}_proj.weight" for expert in range(384) for part in ("gate", "up", "down")]
    names = sorted(f"model.layers.{layer}.{kind}" for layer in range(61) for kind in kinds)
    schema = Schema(tuple(names), ("BF16",) * len(names), ((2048, 7168),) * len(names))
    layers = np.array([int(name.split(".")[2]) for name in names])
    publish(tmp_path / "run", [1, 2])
    with refit.history(f"uri={tmp_path / 'run'}") as history:
        real, row = history.find(), history.rows()[-1]
    entries, rows = [], []
    for number in range(1, 10_001):
        share = 0.2 if number == 7777 else 0.004 + 0.01 / (1 + number / 2000)
        facts = {"number": number, "version": f"step-{number}", "total_bytes": schema.total_bytes}
        facts |= {"changed_bytes": int(share * schema.total_bytes), "wire_bytes": int(0.7 * share * schema.total_bytes)}
        entries.append(replace(real, **facts, metadata={"reward": number / (number + 3000) + np.sin(number) / 50}))
        snapshot = int(0.67 * schema.total_bytes) if number % 150 == 0 else None
        rows.append(row | facts | {"snapshot_bytes": snapshot, "stored_bytes": facts["wire_bytes"] + (snapshot or 0)})

    def count(entry):
        return TensorChanges(schema, entry.changed_bytes / 2 / len(names) * (0.5 + layers / 60), 0 * layers)

    page = draw("s3://bucket/run1", entries, rows, SimpleNamespace(count=count), 200, lambda items, activity: items)
    (tmp_path / "page.html").write_text(page.html)
    assert len(names) > 70_000 and len(page.html) < 3e6
    assert "10,000 versions" in show(browser, tmp_path / "page.html")
    assert "step-7777\n20% changed" in point_at(browser, "Change by layer", (250 + 850 * 0.7777) / 1120)
    overlapping = """return [...document.querySelectorAll('svg')].flatMap(svg => {
        const boxes = [...svg.querySelectorAll('text')].map(text => text.getBoundingClientRect());
        return boxes.filter((a, i) => boxes.slice(0, i).some(b =>
            a.left < b.right && b.left < a.right && a.top + 1 < b.bottom && b.top + 1 < a.bottom));
    }).length"""
    assert browser.execute_script(overlapping) == 0
