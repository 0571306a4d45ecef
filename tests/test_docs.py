import ast
import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

import refit
from refit.pipeline.cli.main import command_names
from refit.pipeline.config.compose import compose
from tests.pipeline.cli.commands import held, ok, publish, run, weights

ROOT = Path(__file__).parent.parent
CONF = ROOT / "conf"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
USER_PAGES = [page for page in PAGES if page.name != "developing.md"]
MAX_PAGES = 34


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def text(page):
    return (ROOT / page).read_text()


def snippets(page):
    return re.findall(r"```python\n(.*?)```", text(page), re.DOTALL)


def snippet(page, uri):
    """The first block of Python on a page that uses this `uri`."""
    return next(code for code in snippets(page) if f'"uri={uri}"' in code)


def prose(page):
    return re.sub(r"```.*?```", "", text(page), flags=re.DOTALL)


def command_lines(page):
    """The arguments of each `refit` command on a page, with a local folder in place of its bucket."""
    lines = re.findall(r"(?m)^refit (.*)", text(page).replace("s3://bucket/", "runs/").replace("\\\n", ""))
    return [shlex.split(line, comments=True) for line in lines]


def missing(names, reference):
    """Those of `names` that no code span of `reference` consists of, alone or with a value."""
    return [name for name in names if not re.search(rf"`{re.escape(name)}[`=]", reference)]


def keys(node, prefix=""):
    for key, value in node.items() if isinstance(node, dict) else ():
        if key not in ("defaults", "hydra", "_target_"):
            yield f"{prefix}{key}"
            yield from keys(value, f"{prefix}{key}.")


def settings(path):
    """The keys of one YAML file that hold a value. What only says how to build an object is left out."""
    every = set(keys(yaml.safe_load(path.read_text())))
    leaves = {key for key in every if not any(other.startswith(f"{key}.") for other in every)}
    return sorted(key for key in leaves if not key.endswith("_partial_") and not key.startswith("schemes."))


@pytest.mark.parametrize(
    ("page", "uri"),
    [
        ("docs/api.md", "runs/api"),
        ("docs/api.md", "runs/fleet"),
        ("docs/stages.md", "runs/own"),
        ("docs/weights.md", "runs/fused"),
    ],
)
def test_a_self_contained_snippet_runs(page, uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippet(page, uri), {"__name__": "snippets"})
    assert any(tmp_path.glob("runs/*/_refit/log/*.json"))


def test_the_single_tensors_snippet_runs_on_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    uri = "mooncake://127.0.0.1:50051/scratch"
    exec(snippet("docs/api.md", uri).replace(uri, "scratch"), names)
    assert names["head"].shape == (4, 8) and (tmp_path / "head.safetensors").exists()


def test_the_commands_of_the_rollback_guide_hold_release_and_pin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish("runs/run1", range(1, 43))
    inspect, hold, _needs_a_control_plane, release, pin, unpin = command_lines("docs/guides/rollback.md")
    with refit.subscriber(weights(0), "uri=runs/run1") as subscriber:
        ok(*hold)
        assert subscriber.sync().version == "v41"
        ok(*release)
        assert subscriber.sync().version == "v42"
    ok(*pin)
    assert "pinned" in ok(*inspect)
    ok(*unpin)
    assert "pinned" not in ok(*inspect)


def test_the_guides_check_a_checkpoint_and_pull_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippets("docs/guides/audit.md")[0], {})
    checked = run(*command_lines("docs/guides/audit.md")[0])
    assert checked.status == 1 and "1.weight (it holds v2)" in checked.out
    publish("runs/grpo", [1, 2])
    ok(*command_lines("docs/guides/trl.md")[-1])
    assert held(tmp_path / "final") == 2


def test_the_guides_stage_can_be_chosen_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    page = "docs/guides/write-a-stage.md"
    Path("my_stages.py").write_text(snippets(page)[0].partition("class Ranges")[0])
    Path("my_conf/transfer").mkdir(parents=True)
    Path("my_conf/transfer/http.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", text(page))[1])
    try:
        assert "HttpTransfer" in ok(
            "graph", "--config-dir", "my_conf", "transfer=http", "transfer.url=http://127.0.0.1"
        )
    finally:
        sys.modules.pop("my_stages", None)


@pytest.mark.parametrize("page", USER_PAGES, ids=name_of)
def test_the_commands_on_a_page_take_the_keys_that_it_gives_them(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in command_lines(page):
        if not {"COMMAND", "--multirun", "--config-dir", "--cfg"} & set(words):
            ok(*(word for word in words if word != "&"), "--cfg", "job")  # prints the config, and runs nothing


@pytest.mark.parametrize("page", USER_PAGES, ids=name_of)
def test_the_python_on_a_page_uses_only_names_and_overrides_that_exist(page):
    """This also covers the snippets that need an engine or a trainer, and so run only in the tests of those."""
    for code in snippets(page):
        for node in ast.walk(ast.parse(code)):
            match node:
                case ast.Attribute(value=ast.Name(id="refit"), attr=name):
                    assert name in refit.__all__
                case ast.ImportFrom(module=module) if module.startswith("refit."):
                    assert importlib.util.find_spec(module), module
        if overrides := re.findall(r'"([a-z_.]+=[^"{]+)"', code):
            compose(overrides)  # builds nothing, so no store is contacted


def test_the_manual_stays_short():
    assert len(list((ROOT / "docs").rglob("*.md"))) <= MAX_PAGES


@pytest.mark.parametrize("page", USER_PAGES, ids=name_of)
def test_no_page_sends_a_user_into_the_tests(page):
    assert re.findall(r"\btests[/.]\w+", text(page)) == []


def test_measured_figures_stand_on_one_page():
    assert [name_of(page) for page in PAGES if "<!-- bench:" in text(page)] == ["README.md", "docs/benchmarks.md"]


def test_every_public_name_is_in_the_reference():
    page = text("docs/api.md") + text("docs/stages.md")
    assert [name for name in refit.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("command", command_names())
def test_every_command_is_in_the_reference_with_its_keys(command):
    section = re.search(rf"(?ms)^## {command}$(.*?)^## ", prose("docs/commands.md"))
    assert section, f"docs/commands.md has no section for {command}"
    assert missing(settings(CONF / f"command/{command}.yaml"), section[1]) == []


def test_every_config_key_and_choice_is_in_the_reference():
    names = set(settings(CONF / "config.yaml"))
    for path in CONF.glob("*/*.yaml"):
        if (group := path.parent.name) not in ("command", "experiment"):
            names |= {f"{group}.{key}" for key in settings(path)}
            names |= set() if path.stem == "default" else {f"{group}={path.stem}"}
    assert missing(sorted(names), prose("docs/configuration.md")) == []


def test_every_recipe_is_in_the_reference():
    page = prose("docs/commands.md").replace("`experiment=", "`")
    assert missing([path.stem for path in CONF.glob("experiment/*.yaml")], page) == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / target).resolve() for target in re.findall(r"\]\(([^)#]+)", text(index))}
    assert [page.name for page in PAGES if page.name != "README.md" and page.resolve() not in listed] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{target}#{anchor}"
