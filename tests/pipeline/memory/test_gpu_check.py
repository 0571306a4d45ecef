import sys

import torch

from tests.tools import gpu_check


def test_without_a_gpu_the_check_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    assert gpu_check.main() == 2
    assert "nothing was tested or measured" in capsys.readouterr().out


def test_a_part_is_stopped_at_its_deadline_and_a_failure_is_told():
    assert gpu_check.run(["sleep", "60"], 0.05, {}).startswith("STOPPED")
    assert gpu_check.run(["sh", "-c", "exit $STATUS"], 30, {"STATUS": "3"}) == "FAILED with status 3"
