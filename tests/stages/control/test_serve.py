import re
import signal
import subprocess
import sys

import pytest

from refit.pipeline.cli.main import main
from refit.stages.backends.control import Control
from tests.stages.control.support import entry

TOKEN = "s3cr3t/+=="


def test_serve_keeps_its_state_stops_cleanly_and_never_shows_its_token(tmp_path, capsys):
    command = [sys.executable, "-m", "refit.pipeline.cli", "serve", f"control.token={TOKEN}", "state=a b=c/state"]
    for stop in (signal.SIGTERM, signal.SIGINT):
        with subprocess.Popen(
            [*command, "control.address=127.0.0.1:0"],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as server:
            try:
                greeting = server.stdout.readline()
                address = re.match(r"Serving on (\S+),", greeting)[1]
                if stop == signal.SIGTERM:
                    with Control(address, token=TOKEN) as control:
                        control.announce("default", entry(1))
                assert main(["status", f"control.address={address}", f"control.token={TOKEN}"]) == 0
                assert main(["status", f"control.address={address}", f"control.token={TOKEN}x"]) == 2
                server.send_signal(stop)
                rest, _ = server.communicate(timeout=60)
            finally:
                server.kill()
        printed = capsys.readouterr()
        assert (server.returncode, rest) == (0, "")
        assert "the newest version is v1" in printed.out and "refused the token" in printed.err
        assert "s3cr3t" not in greeting + printed.out + printed.err
    assert [path.name for path in tmp_path.rglob("*")] == ["a b=c", "state"]
    assert b"s3cr3t" not in (tmp_path / "a b=c" / "state").read_bytes()


@pytest.mark.parametrize("more", [["--cfg", "job"], ["--cfg", "all"], ["--cfg", "job", "--resolve"], ["nonsense=1"]])
def test_printed_configs_and_errors_hide_the_token(more, capsys):
    main(["serve", f"control.token={TOKEN}", *more])
    printed = "".join(capsys.readouterr())
    assert ("token" in printed or "nonsense" in printed) and "s3cr3t" not in printed


def test_serve_refuses_to_listen_widely_with_no_token(tmp_path, capsys):
    assert main(["serve", "control.address=0.0.0.0:0", f"state={tmp_path}"]) == 2
    assert "allow_anonymous=true" in capsys.readouterr().err


def test_status_names_a_control_plane_that_is_not_there(closed_endpoint, capsys):
    assert main(["status", f"control.address={closed_endpoint}"]) == 1
    assert "is unavailable" in capsys.readouterr().err
