import subprocess
import sys
from pathlib import Path


def test_sigkills_of_publisher_and_pull_lose_nothing_and_leave_nothing_stuck(tmp_path):
    command = [sys.executable, "-m", "tests.tools.kills", tmp_path, "12"]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("12 kills")
