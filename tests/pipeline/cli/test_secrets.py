"""Secrets inside URLs reach no output, and copies of the weights are closed to other users."""

import os
import signal
import stat
import subprocess
import sys

import pytest
from safetensors.torch import save_file

import refit
from tests.pipeline.cli.commands import ok, publish, run, weights

URLS = [
    "s3://id:hunter2@bucket/run",
    "s3://id:hun/ter2@bucket/run",
    "az://container/run?sv=2027&sig=hunter2",
    "https://127.0.0.1:9/model?X-Amz-Signature=hunter2&part=1",
]


@pytest.mark.parametrize("url", URLS)
def test_a_secret_in_a_url_is_hidden_in_the_shown_config_and_in_errors(url, closed_endpoint, tmp_path):
    endpoint = f"store.endpoint_url={closed_endpoint}"
    for flags in (["--cfg", "job"], ["--cfg", "job", "--resolve"], ["--info", "config"]):
        shown = ok("inspect", f"uri={url}", endpoint, *flags)
        assert "ter2" not in shown and "***" in shown
    failed = run("inspect", f"uri={url}", endpoint)
    assert failed.err and "ter2" not in failed.err
    with refit.publisher(f"uri={tmp_path}") as publisher, pytest.raises(refit.ConfigError) as caught:
        publisher.publish(url)
    assert "ter2" not in str(caught.value)


def test_a_cache_is_closed_to_other_users(tmp_path):
    publish(tmp_path / "run", [1])
    with refit.subscriber(weights(0), f"uri={tmp_path}/run", f"cache_dir={tmp_path}/cache") as subscriber:
        subscriber.sync()
    [folder] = (tmp_path / "cache").iterdir()
    assert len(list(folder.iterdir())) > 1 and stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_relay_removes_the_cache_of_one_that_was_killed_and_no_other(tmp_path):
    publish(tmp_path / "run", [1])
    (temporary := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "refit.pipeline.cli", "relay", f"uri={tmp_path}/run", "relay.address=127.0.0.1:0"]
    relays = []

    def start():
        relays.append(subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}, stdout=subprocess.PIPE))
        return relays[-1].stdout.readline().decode().split()[-1]

    try:
        _, alive = start(), start()
        relays[0].kill()
        relays[0].wait(30)
        newest = start()
        assert set(map(str, temporary.glob("refit-relay-*"))) == {alive, newest}
        for relay in relays[1:]:
            relay.send_signal(signal.SIGTERM)
            relay.wait(30)
        assert not list(temporary.glob("refit-relay-*"))
    finally:
        for relay in relays:
            relay.kill()


def test_publish_says_which_files_it_took(tmp_path):
    save_file(weights(0), tmp_path / "model.safetensors")
    for name in ("config.json", "wandb_config.json", "tokenizer.json"):
        (tmp_path / name).write_text("{}")
    said = ok("publish", f"uri={tmp_path}/run", f"checkpoint={tmp_path}")
    assert said.splitlines()[-1] == "With these files: config.json, tokenizer.json"
