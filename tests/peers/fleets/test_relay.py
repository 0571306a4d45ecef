"""`refit relay` and caches among real processes, which are killed, frozen and corrupted in the middle of a step."""

import json
import multiprocessing
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

import refit
from refit.pipeline.config.build import open_subscriber
from refit.pipeline.config.compose import compose
from tests.faults import Faults
from tests.servers import free_ports
from tests.tools.region import running, weights_at
from tests.tools.sizing import Deployment

ELEMENTS = 1 << 20
ROOT = Path(__file__).parents[3]


@contextmanager
def relay(*overrides):
    command = (sys.executable, "-m", "refit.pipeline.cli", "relay", *overrides)
    with running(*command, stdout=subprocess.PIPE, text=True) as process:
        process.address = re.search(r" on (\S+),", process.stdout.readline())[1]
        yield process


@pytest.fixture
def uri(tmp_path):
    return f"uri={tmp_path / 'store'}"


@pytest.fixture
def publisher(uri):
    with refit.publisher(uri, "chunk_bytes=65536") as publisher:
        publisher.publish(weights_at(0, ELEMENTS))
        yield publisher


def test_generators_converge_when_their_relay_fails_in_the_middle_of_a_step(tmp_path, uri, publisher, caplog):
    """The relay has TLS and a token. A generator reads one record at a time, and the fault comes after its first."""
    key, certificate, due = tmp_path / "key.pem", tmp_path / "cert.pem", []
    subject = ("-subj", "/CN=relay", "-addext", "subjectAltName=IP:127.0.0.1")
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", key, "-out", certificate],
        check=True,
    )
    protection = (f"cert_file={certificate}", f"key_file={key}", "control.token=secret")

    def corrupt():
        for path in [*tmp_path.glob("relay/*/*/*"), *tmp_path.glob("host/*/*/*")]:
            path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))

    with relay(uri, "relay.address=127.0.0.1:0", f"cache_dir={tmp_path / 'relay'}", *protection) as process:
        reading = (uri, f"relay.address={process.address}", "control.token=secret", f"control.ca_file={certificate}")
        reading += (f"cache_dir={tmp_path / 'host'}", "workers=0", "transfer.range_bytes=1")
        faults = {
            "corrupted": (corrupt, None),
            "frozen": (lambda: process.send_signal(signal.SIGSTOP), "did not answer"),
            "killed": (process.kill, "without its relay"),
        }
        for step, (fault, warning) in enumerate(faults.values(), 1):
            with ExitStack() as stack:
                seen = stack.enter_context(Faults(uri.removeprefix("uri=")))
                helds = [weights_at(step - 1, ELEMENTS) for _ in range(2)]
                generators = [
                    stack.enter_context(
                        open_subscriber(
                            held, compose([*reading, *seen.overrides]), progress=lambda *_: due and due.pop()()
                        )
                    )
                    for held in helds
                ]
                assert all(generator.sync() and generator.version == f"v{step}" for generator in generators)
                publisher.publish(weights := weights_at(step, ELEMENTS))
                caplog.clear()
                due.append(fault)
                for generator, held in zip(generators, helds, strict=True):
                    generator.sync()
                    assert torch.equal(held["w"], weights["w"]) and not due
                assert (warning or "is damaged") in caplog.text
                assert len(seen.keys("read_into")) == (31 if warning else 0)  # of 32 records
            process.send_signal(signal.SIGCONT)


def _follow(uri, cache, barrier, results):
    held = weights_at(0, ELEMENTS)
    with Faults(uri.removeprefix("uri=")) as faults, refit.subscriber(held, uri, cache, *faults.overrides) as generator:
        generator.sync()
        faults.calls.clear()
        for _ in range(2):  # before the step is published, and after
            barrier.wait(200)
        generator.sync()
    results.put((faults.bytes_read, torch.equal(held["w"], weights_at(1, ELEMENTS)["w"])))


def test_sixteen_processes_draw_one_delta_through_a_cache(tmp_path, uri, publisher):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "refit.pipeline.subscribing.subscriber"])
    barrier, results = processes.Barrier(17), processes.Queue()
    with ExitStack() as stack:
        for _ in range(16):
            process = processes.Process(target=_follow, args=(uri, f"cache_dir={tmp_path / 'host'}", barrier, results))
            process.start()
            stack.callback(process.kill)
        barrier.wait(200)
        delta = publisher.publish(weights_at(1, ELEMENTS)).wire_bytes
        barrier.wait(200)
        read, exact = zip(*(results.get(timeout=200) for _ in range(16)), strict=True)
    assert all(exact) and delta <= sum(read) <= 1.25 * delta


def test_the_link_to_a_far_region_carries_what_the_sizing_model_says(tmp_path):
    flags = ("--generators=3", "--megabytes=2", "--steps=1", "--json", tmp_path / "out")
    subprocess.run([sys.executable, "-m", "tests.tools.region", *flags], check=True, cwd=ROOT, timeout=280)
    found = json.loads((tmp_path / "out").read_text())
    assert found["round_trip_s"] >= 0.028  # wirefilter counts whole milliseconds, so each way can be one short
    for way in ("direct", "relay"):
        deltas = found[way]["link_bytes"] / found[way]["delta_bytes"]
        assert 1 <= deltas / Deployment(2e6, 1, 1).store_deltas(3, way) <= 1.25  # with packets' headers


def test_the_guide_runs(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/guides/regions.md").read_text().replace(":8002", f":{free_ports(1)[0]}"), {}
    with ExitStack() as stack:
        for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
            if language == "sh":
                stack.enter_context(relay(*shlex.split(code)[2:]))
            else:
                exec(code, names)
    assert torch.equal(names["replica"]["w"], names["weights"]["w"]) and not caplog.text
    assert all(list(tmp_path.glob(f"{folder}/*/*/*")) for folder in ("refit-cache", "relay-cache"))
