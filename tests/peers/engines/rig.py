"""A real server, checkpoints for it, and what it gave for each of them by its own means."""

import contextlib
import itertools
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from safetensors.torch import load_file, save_file

import refit
from refit.stages.engines.servers.updater import ServerUpdater
from tests.peers.engines.models import checkpoints
from tests.peers.engines.servers import KEY, OPENER, ROOT, SERVERS, Server, free_port


def naming(*servers):
    """The overrides that name servers to a command."""
    urls = ",".join(server.url for server in servers)
    return [f"engine={servers[0].name}", f"engine.url={urls}", f"engine.api_key={KEY}"]


@contextlib.contextmanager
def following(folder, *overrides):
    """`refit follow` as a user runs it. Yields a function that gets one of its pages: the status, or else the text."""
    port = free_port()
    command = [Path(sys.executable).with_name("refit"), "follow", *overrides, f"ready_address={port}"]
    with (folder / "follow.log").open("w") as log, subprocess.Popen(command, stdout=log) as process:

        def probe(page="/ready", text=False):
            assert process.poll() is None
            try:
                response = OPENER.open(f"http://127.0.0.1:{port}{page}", timeout=30)
            except urllib.error.HTTPError as error:
                response = error
            except urllib.error.URLError:
                return None
            with response:
                return response.read().decode() if text else response.status

        probe.pid = process.pid
        try:
            yield probe
        finally:
            process.terminate()
            process.send_signal(signal.SIGCONT)  # a test may have frozen it
        assert process.wait(60) == 0


def from_the_readme(history, port):
    """What follows `vllm serve` in the README's first example, and its training loop, for this history and port."""
    page = (ROOT / "README.md").read_text().replace("/shared/run1", str(history)).replace(":8000", f":{port}")
    return shlex.split(re.search(r"```sh\nvllm serve (.*)\n```", page)[1]), re.search(r"(?s)```python\n(.*?)```", page)[
        1
    ]


def fetch(url, body, headers):
    """The status and the body of the answer to a POST, or with no body a GET."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", **headers})
    try:
        with OPENER.open(request, timeout=300) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


@contextlib.contextmanager
def router(replicas):
    """Knows nothing of Refit: it passes each request, with its headers, to any replica that takes a connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) if self.command == "POST" else None
            answer = 502, b"{}"
            for replica in random.sample(replicas, len(replicas)):
                with contextlib.suppress(OSError, HTTPException):
                    answer = fetch(replica.url + self.path, body, dict(self.headers))
                    self.server.answered.append(replica)
                    break
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(answer[1])))
            self.end_headers()
            self.wfile.write(answer[1])

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answered, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@dataclass
class Rig:
    server: Server
    steps: list[Path]
    expected: list[tuple]
    folder: Path

    @property
    def overrides(self):
        return [f"uri={self.folder / 'run'}", f"seed={self.steps[0]}"]

    def publish(self, step):
        with refit.publisher(*self.overrides) as publisher:
            return publisher.publish(self.steps[step]).version

    def go_to(self, version, driver=None):
        return ServerUpdater(driver or self.server.driver(), self.overrides).update(version)

    def serves(self, step, version):
        assert self.server.version() == version
        checksums, logprobs = self.server.state()
        assert checksums == self.expected[step][0]
        assert logprobs == self.expected[step][1]

    def assert_check_finds_random_stale_sets(self):
        """The engine's own reload brings a version, but for some tensors: one, all, whole kinds, and random sets."""
        uri, mixed = f"uri={self.folder / 'stale'}", shutil.copytree(self.steps[2], self.folder / "mixed")
        with refit.publisher(uri, "graph=audit") as publisher:
            publisher.publish(self.steps[1]), publisher.publish(self.steps[2])
        new, published, unpublished = (load_file(self.steps[step] / "model.safetensors") for step in (2, 1, 3))
        names = sorted(name for name in new if not any(new[name].equal(old[name]) for old in (published, unpublished)))
        draw, checker = random.Random(0), ServerUpdater(self.server.driver(), [uri])
        sets = [draw.sample(names, size) for size in (1, 1, 2, len(names), *draw.sample(range(3, len(names)), 6))]
        sets += [[name for name in names if kind in name] for kind in ("embed", "_proj", "norm", "down_proj")]
        for stale in (*sets, []):
            old = draw.choice([published, unpublished])
            save_file(new | {name: old[name] for name in stale}, mixed / "model.safetensors")
            self.server.reload(mixed)
            report = checker.check("v2")
            assert (report.matches, set(report.differing), report.unchecked) == (not stale, set(stale), ())
            assert report.stale == (dict.fromkeys(stale, "v1") if old is published else {})

    def following(self, *overrides):
        return following(self.folder, *self.overrides, *naming(self.server), *overrides)

    def printed(self):
        return (self.folder / "follow.log").read_text()


@contextlib.contextmanager
def rigged(folder, engine, kind, tp=1, flags=(), steps=6, **variables):
    steps = checkpoints(kind, folder, steps)
    with SERVERS[engine](folder, tp, flags=flags) as server:
        expected = [server.start(steps[0], **variables).state()]
        for step in steps[1:]:
            server.reload(step)
            expected.append(server.state())
        server.reload(steps[0])
        assert server.state() == expected[0]
        assert all(a[0] != b[0] and a[1] != b[1] for a, b in itertools.combinations(expected, 2))
        yield Rig(server, steps, expected, folder)
