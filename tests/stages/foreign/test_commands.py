import json

import pytest

from refit.pipeline.cli.main import main
from tests.stages.foreign.writers import modelexpress_delta, save, steps


@pytest.fixture
def settings(tmp_path):
    versions = steps(2)
    for number in (1, 2):
        modelexpress_delta(tmp_path / "history", number, versions)
    return [f"uri={tmp_path / 'history'}", f"seed={save(tmp_path / 'seed', versions[0])}"]


def test_status_and_inspect_know_a_foreign_historys_versions_and_sizes(settings, tmp_path, capsys):
    assert main(["status", *settings, "json=true"]) == 0
    assert json.loads(capsys.readouterr().out)["newest"] == "v2"
    assert main(["inspect", *settings, "json=true"]) == 0
    sizes = {v: sum(file.stat().st_size for file in tmp_path.glob(f"history/{v}/*")) for v in ("v1", "v2")}
    assert {row["version"]: row["wire_bytes"] for row in json.loads(capsys.readouterr().out)} == sizes


def test_clean_up_deletes_nothing_of_a_foreign_history(settings, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    main(["gc", *settings, "retention.keep=1", "retention.grace_s=0"])
    assert sorted(tmp_path.rglob("*")) == before


def test_verify_and_inspect_read_a_foreign_history_and_claim_no_proof(settings, tmp_path, capsys):
    assert (main(["verify", *settings]), main(["inspect", *settings])) == (0, 0)
    printed = capsys.readouterr().out
    assert "Rebuilt 2 versions" in printed and "2 versions written by another tool" in printed
    assert "Verified" not in printed
    next(tmp_path.glob("history/v1/*.safetensors")).unlink()
    assert main(["verify", *settings]) == 1
