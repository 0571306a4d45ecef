import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import yaml

import refit
from refit.pipeline.cli.main import command_names
from tests.fixtures.surface import keys
from tests.pipeline.cli.commands import held, ok, publish, run, weights

ROOT = Path(__file__).parent.parent
CONF = ROOT / "conf"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# For each guide, the test module that takes its code from the page and runs it.
GUIDES = {
    "audit": "pipeline/test_generator_graph.py",
    "experiments": "peers/test_bench.py",
    "fp8": "stages/trainers/test_guides.py",
    "lora": "peers/engines/test_adapters.py",
    "other-frameworks": "stages/trainers/test_guides.py",
    "own-loop": "peers/trainers/test_trl.py",
    "production": "peers/engines/test_unattended.py",
    "regions": "peers/fleets/test_relay.py",
    "rollback": "pipeline/publishing/test_rollback.py",
    "trl": "peers/trainers/trl_runs.py",
    "verl": "peers/trainers/test_verl.py",
    "write-a-stage": "pipeline/test_generator_graph.py",
}


def text(page):
    return (ROOT / page).read_text()


def snippets(page):
    return re.findall(r"```python\n(.*?)```", text(page), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", text(page), flags=re.DOTALL)


def command_lines(page):
    """The arguments of each `refit` command on a page, with a local folder in place of its bucket."""
    lines = re.findall(r"(?m)^refit (.*)", text(page).replace("s3://bucket/", "runs/"))
    return [shlex.split(line, comments=True) for line in lines]


def missing(names, reference):
    """Those of `names` that no code span of `reference` consists of, alone or with a value."""
    return [name for name in names if not re.search(rf"`{re.escape(name)}[`=]", reference)]


def settings(path):
    """The keys of one YAML file that hold a value. What only says how to build an object is left out."""
    every = set(keys(yaml.safe_load(path.read_text())))
    leaves = {key for key in every if not any(other.startswith(f"{key}.") for other in every)}
    return sorted(key for key in leaves if not key.endswith("_partial_") and not key.startswith("schemes."))


@pytest.mark.parametrize(
    ("page", "which"),
    [
        ("docs/api.md", 0),
        ("docs/stages.md", 0),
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


def test_the_readmes_loop_reaches_a_generator(tmp_path):
    model, served = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8).bfloat16()
    names = {"model": model, "batches": [1, 2], "train_step": lambda model, batch: model.weight.data.add_(batch)}
    exec(snippets("README.md")[0].replace("/shared/run1", str(tmp_path)), names)
    with refit.subscriber(served, f"uri={tmp_path}") as subscriber:
        assert subscriber.sync().version == "v2"
    assert torch.equal(served.weight, model.weight.bfloat16())


def test_the_single_tensors_snippet_runs_on_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippets("docs/mooncake.md")[0].replace("mooncake://127.0.0.1:50051/", ""), names)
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


def test_every_guide_has_a_test_that_reads_it():
    assert sorted(GUIDES) == sorted(page.stem for page in (ROOT / "docs/guides").glob("*.md"))
    for guide, module in GUIDES.items():
        assert re.search(rf'{guide}\.md|"{guide}"', text(f"tests/{module}")), guide


def test_every_public_name_is_in_the_reference():
    page = text("docs/api.md")
    assert [name for name in refit.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("command", command_names())
def test_every_command_is_in_the_reference_with_its_keys(command):
    section = re.search(rf"(?ms)^## {command}$(.*?)^## ", prose("docs/commands.md"))
    assert section, f"docs/commands.md has no section for {command}"
    reference = prose("docs/bench.md") if command == "bench" else section[1]
    assert missing(settings(CONF / f"command/{command}.yaml"), reference) == []


def test_every_config_key_and_choice_is_in_the_reference():
    names = set(settings(CONF / "config.yaml"))
    for path in CONF.glob("*/*.yaml"):
        if (group := path.parent.name) not in ("command", "experiment"):
            names |= {f"{group}.{key}" for key in settings(path)}
            names |= set() if path.stem == "default" else {f"{group}={path.stem}"}
    assert missing(sorted(names), prose("docs/configuration.md")) == []


def test_every_recipe_is_in_the_reference():
    page = prose("docs/bench.md").replace("`experiment=", "`")
    assert missing([path.stem for path in CONF.glob("experiment/*.yaml")], page) == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / target).resolve() for target in re.findall(r"\]\(([^)#]+)", text(index))}
    assert [page.name for page in PAGES if page.name != "README.md" and page.resolve() not in listed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{target}#{anchor}"
