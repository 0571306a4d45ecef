import re
import subprocess
import sys
from statistics import fmean

import pytest
import torch

import refit
from refit.pipeline.cli.demo import Rollouts, TinyDecoder, check, load, sha256
from refit.pipeline.cli.main import main
from refit.pipeline.errors import IntegrityError
from refit.pipeline.launch.fleet import Served
from refit.stages.capture import Capture
from tests.stages.trainers.models import save_tiny_llama

ROW = re.compile(r"^ *\d+  (v\d+) +([\d.]+) +(whole|[\d.]+%) +[\d.]+ \w+ +([\d.]+)% +[\d.]+ ms  (\d+ of \d+)$", re.M)


def demo(capsys, *overrides):
    """The rows that it printed: version, reward, share changed, percent sent, generators exact."""
    status = main(["demo", *overrides])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return ROW.findall(printed.out)


def test_the_default_demo_learns_sends_little_and_keeps_its_history_with_no_transformers(tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "refit.pipeline.cli", "demo", "uri=my run"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert (finished.returncode, finished.stderr) == (0, "")
    versions, rewards, changed, sent, exact = zip(*ROW.findall(finished.stdout), strict=True)
    assert versions == tuple(f"v{step}" for step in range(1, 21)) and set(exact) == {"2 of 2"}
    assert fmean(map(float, rewards[-5:])) > fmean(map(float, rewards[:5])) + 0.08
    assert changed[0] == "whole" and max(map(float, sent[1:])) < 3

    torch.manual_seed(0)
    first, kept = TinyDecoder().bfloat16(), TinyDecoder().bfloat16()
    with refit.subscriber(kept, f"uri={tmp_path / 'my run'}") as subscriber:
        assert subscriber.sync().version == "v20"
        subscriber.sync("v1")
    assert sha256(kept.named_parameters()) == sha256(first.named_parameters())


def test_sharded_trainers_reach_tensor_parallel_ranks_over_nixl_with_a_control_plane_of_its_own(capsys):
    rows = demo(capsys, "graph=nixl", "trainers=2", "tensor_parallel=2", "generators=1", "steps=3", "rollouts=8")
    assert [(row[0], row[-1]) for row in rows] == [(f"v{step}", "1 of 1") for step in (1, 2, 3)]


@pytest.mark.filterwarnings("error:.*past_key_values")
def test_a_transformers_model_goes_on_from_its_cache_with_no_warning(tmp_path):
    loaded, tokens = load(save_tiny_llama(tmp_path), torch.float32, seed=0), torch.tensor([[3, 4, 5, 6]])
    with torch.no_grad():
        _, cache = loaded.logits(tokens[:, :-1])
        torch.testing.assert_close(loaded.logits(tokens[:, -1:], cache)[0], loaded.logits(tokens)[0][:, -1:])


class OffByOneBit(Capture):
    """Refit's own proof cannot see this fault: it digests what was captured."""

    def __call__(self, weights: object) -> refit.Captured:
        copies = {name: tensor.bfloat16() for name, tensor in weights.state_dict().items()}
        copies["norm.weight"].view(torch.int16)[0] ^= 1
        return super().__call__(copies)


def test_a_mismatch_fails_the_demo(capsys):
    assert main(["demo", f"capture._target_={__name__}.OffByOneBit", "generators=1", "rollouts=1"]) == 1
    assert "generator-0 rank 0 is not exact" in capsys.readouterr().err


def test_one_wrong_bit_on_one_rank_or_a_wrong_version_fails_the_check():
    def served(version, *weights):
        return {"generator-0": Served(version, [Rollouts([], [], sha256([("w", rank)])) for rank in weights])}

    right = torch.ones(1000, dtype=torch.bfloat16)
    wrong, expected = right.clone(), sha256([("w", right)])
    wrong.view(torch.int16)[999] ^= 1
    check(served("v2", right, right), "v2", expected)
    with pytest.raises(IntegrityError, match="generator-0 rank 1 is not exact"):
        check(served("v2", right, wrong), "v2", expected)
    with pytest.raises(IntegrityError, match="It reports v1"):
        check(served("v1", right), "v2", expected)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("generators=0", "generators is 0"),
        ("steps=two", "steps is 'two'"),
        ("trainers=1.5", "trainers is 1.5"),
        ("learning_rate=-1", "learning_rate is -1"),
        ("tokens=999", "tokens is 999"),
        ("capture.dtype=float16", "bfloat16"),
        ("launcher=slurm", "monarch"),
        ("uri=ftp://host/run", "scheme"),
    ],
)
def test_a_bad_setting_is_named_with_no_traceback(capsys, override, named):
    assert main(["demo", override]) != 0
    message = capsys.readouterr().err
    assert named in message and "Traceback" not in message
