import re
from pathlib import Path

import pytest

import refit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "which"),
    [
        ("README.md", 0),
        ("docs/api.md", 0),
        ("docs/architecture.md", 0),
        ("docs/fleets.md", 0),
        ("docs/sharding.md", 1),
        ("docs/sharding.md", 2),
        ("docs/weights.md", 0),
    ],
)
def test_a_self_contained_snippet_runs(page, which, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippets(page)[which], {"__name__": "snippets"})
    assert any(tmp_path.glob("runs/*/_refit/log/*.json"))


def test_the_single_tensors_snippet_runs_on_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippets("docs/mooncake.md")[0].replace("mooncake://127.0.0.1:50051/", ""), names)
    assert names["head"].shape == (4, 8) and (tmp_path / "head.safetensors").exists()


def test_every_public_name_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in refit.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], target
