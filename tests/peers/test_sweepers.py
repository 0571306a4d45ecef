"""Sweeps through Hydra's real joblib launcher and Optuna sweeper."""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from tests.pipeline.cli.commands import save

ROOT = Path(__file__).parents[2]


def sweep(folder, *arguments):
    path = os.pathsep.join(str(ROOT / name) for name in (".venv-sweepers", ".pkg"))
    command = [sys.executable, "-m", "refit.pipeline.cli", *arguments, "--multirun"]
    ran = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=280
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout + ran.stderr


def saved_by_hydra(folder):
    return "".join(path.read_text() for path in (folder / "multirun").rglob("*.yaml"))


def test_joblib_runs_each_job_with_secrets_that_reach_no_file(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/mine.yaml").write_text("control: {token: hunter2}\n")
    output = sweep(
        tmp_path,
        *("publish", "-cd", "conf", "-cn", "mine", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"),
        *(f"checkpoint={save(tmp_path / 'saved', 1)}", "encode.level=1,3", "+engine.api_key=hunter3"),
        "uri=sweep/level${encode.level}/${control.token}-${engine.api_key}",
    )
    histories = sorted(path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.glob("sweep/*/*/_refit"))
    assert histories == ["sweep/level1/hunter2-hunter3", "sweep/level3/hunter2-hunter3"]
    assert "encode.level=3" in saved_by_hydra(tmp_path) and "hunter" not in saved_by_hydra(tmp_path)
    assert "launching 2 jobs" in output


def test_optuna_minimises_a_column_of_the_benchmark(tmp_path):
    sweep(
        tmp_path,
        *("bench", "size=1MB", "tensors=4", "steps=1", "warmup=0", "objective=wire_bytes", "control.token=hunter2"),
        *("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"),
        "encode.compression=none,zstd",
    )
    (results,) = tmp_path.glob("multirun/*/*/optimization_results.yaml")
    best, measured = yaml.safe_load(results.read_text()), pq.read_table(tmp_path / "results/steps")["wire_bytes"]
    assert best["best_params"] == {"encode.compression": "zstd"}
    assert best["best_value"] == min(measured.to_pylist()) < max(measured.to_pylist())
    assert "hunter2" not in saved_by_hydra(tmp_path)
