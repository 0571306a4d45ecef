"""A far region, in network namespaces: how soon its generators are current, with a relay and without. Needs root.

python -m tests.tools.region [--generators 8] [--megabytes 12] [--steps 3]

An S3 server (moto) is on one host, and the generator processes and the relay are on another, 30 ms and 100 Mbit/s
away. The model is small and all of it changes, so that the link sets the time, and not the cores that all share.
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

import refit
from tests import servers
from tests.peers.namespaces import inside, ip, namespace

STORE, FAR, RELAY = "10.78.0.1", "10.78.0.2", "127.0.0.1:8002"
WHERE = (f"uri=s3://{servers.BUCKET}/run", f"store.endpoint_url=http://{STORE}:9000", "timeout_s=120")
ROUND_TRIP_MS, MBIT = 30, 100


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **{"stdin": subprocess.DEVNULL, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("A server did not start.")
        time.sleep(0.05)


@contextmanager
def slow_link():
    """The store's host and the far one. Packets cross a third, where wirefilter delays them: netem may be absent."""
    with ExitStack() as stack:
        near, wire, far = (stack.enter_context(namespace()) for _ in range(3))
        for host, address, side in ((near, STORE, "near"), (far, FAR, "far")):
            ip("link", "add", "wan", "netns", host, "type", "veth", "peer", "name", side, "netns", wire)
            ip("-n", host, "address", "add", f"{address}/24", "dev", "wan")
            ip("-n", host, "link", "set", "wan", "up")
            shaping = ("tbf", "rate", f"{MBIT}mbit", "burst", "128kb", "latency", "100ms")
            subprocess.run(["tc", "-n", host, "qdisc", "add", "dev", "wan", "root", *shaping], check=True, timeout=30)
            ip("-n", wire, "tuntap", "add", f"tap-{side}", "mode", "tap")
            ip("-n", wire, "link", "add", f"bridge-{side}", "up", "type", "bridge")
            for device in (side, f"tap-{side}"):
                ip("-n", wire, "link", "set", device, "master", f"bridge-{side}", "txqueuelen", "10000", "up")
        switch = Path(stack.enter_context(tempfile.TemporaryDirectory()), "switch")
        with inside(wire):
            quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}  # both end with their input
            stack.enter_context(running("vde_switch", "--hub", "--tap", "tap-near", "--sock", switch, **quiet))
            until((switch / "ctl").exists)
            delay = str(ROUND_TRIP_MS // 2)
            stack.enter_context(running("wirefilter", "-v", f"{switch}:tap://tap-far", "-d", delay, **quiet))
        yield near, far


def connect_s():
    """The time of one round trip to the store, or None if it is not listening."""
    start = time.perf_counter()
    with suppress(OSError), socket.create_connection((STORE, 9000), 5):
        return time.perf_counter() - start


def weights_at(step, elements):
    """Every step draws each element's low byte anew, so that a delta has about a byte for each."""
    high, low = (torch.Generator().manual_seed(seed) for seed in (0, step + 1))
    bits = torch.randint(0x3C, 0x3E, (elements // 4096, 4096), generator=high, dtype=torch.int16) << 8
    return {"w": (bits | torch.randint(256, bits.shape, generator=low, dtype=torch.int16)).view(torch.bfloat16)}


def generator(orders, elements):
    """Starts with the trainer's first weights. For each order, follows that many steps with those overrides."""
    torch.set_num_threads(1)
    held, step = weights_at(0, elements), 0
    for overrides, steps in iter(orders.recv, None):
        with refit.subscriber(held, *WHERE, "announce.max_interval_s=0.1", *overrides) as subscriber:
            subscriber.sync()
            for _ in range(steps):
                orders.send("waiting")
                subscriber.wait()
                subscriber.sync()
                orders.send(time.monotonic())
                orders.recv()  # until all are done, so that this check slows none of them
                assert torch.equal(held["w"], weights_at(step := step + 1, elements)["w"])
            orders.send("exact")


def received(host):
    shown = subprocess.check_output(["ip", "-n", host, "-json", "-stats", "link", "show", "wan"], timeout=30)
    return json.loads(shown)[0]["stats64"]["rx"]["bytes"]


def answers(pipes):
    until(lambda: all(pipe.poll(1) for pipe in pipes))
    return [pipe.recv() for pipe in pipes]


def measure(generators=8, megabytes=12, steps=3):
    """For each way, the medians over `steps`, after one more that loads the kernels. Times count from the commit."""
    os.environ.update(servers.ENVIRONMENT)
    elements, figures, step = int(megabytes * 1e6), {}, 0
    with ExitStack() as stack:
        near, far = stack.enter_context(slow_link())
        with inside(near):
            silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.enter_context(running(sys.executable, "-m", "moto.server", "-H", STORE, "-p", "9000", **silent))
        with inside(far):
            processes = multiprocessing.get_context("forkserver")
            processes.set_forkserver_preload(["torch", "numba", "boto3", "refit.pipeline.subscribing.subscriber"])
            pipes = []
            for _ in range(generators):
                ours, theirs = processes.Pipe()
                (process := processes.Process(target=generator, args=(theirs, elements))).start()
                stack.callback(process.kill)
                theirs.close()
                pipes.append(ours)
            until(connect_s)
        stack.enter_context(inside(near))
        servers.s3_client(f"http://{STORE}:9000").create_bucket(Bucket=servers.BUCKET)
        publisher = stack.enter_context(refit.publisher(*WHERE, "snapshot.mode=never"))
        publisher.publish(weights_at(0, elements))
        for way, overrides in (("direct", ()), ("relay", (f"relay.address={RELAY}",))):
            if overrides:
                with inside(far):
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    command = (sys.executable, "-m", "refit.pipeline.cli", "relay", *WHERE, f"cache_dir={folder}")
                    stack.enter_context(running(*command, *overrides, stdout=subprocess.PIPE)).stdout.readline()
                time.sleep(1 + 16 * megabytes / MBIT)  # it fetches the newest version when it starts
            rows = []
            for pipe in pipes:
                pipe.send((overrides, steps + 1))
            for _ in range(steps + 1):
                staged = publisher.stage(weights_at(step := step + 1, elements))
                answers(pipes)
                before, delta = received(far), staged.publish().wire_bytes
                committed = time.monotonic()
                rows.append((max(answers(pipes)) - committed, delta, received(far) - before))
                for pipe in pipes:
                    pipe.send("check")
            assert answers(pipes) == ["exact"] * generators
            medians = map(statistics.median, zip(*rows[1:], strict=True))
            figures[way] = dict(zip(("seconds", "delta_bytes", "link_bytes"), medians, strict=True))
        with inside(far):
            return figures | {"round_trip_s": min(connect_s() for _ in range(5))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("generators", 8), ("megabytes", 12), ("steps", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    flags = parser.parse_args()
    found = measure(flags.generators, flags.megabytes, flags.steps)
    if flags.json:
        flags.json.write_text(json.dumps(found))
    print(f"round trip {found['round_trip_s'] * 1e3:.0f} ms; delta {found['direct']['delta_bytes'] / 1e6:.1f} MB")
    for way in ("direct", "relay"):
        seconds, delta, link = found[way].values()
        print(f"{way}: all current after {seconds:.2f} s; {link / delta:.2f} deltas crossed the link")
    print(f"{found['direct']['seconds'] / found['relay']['seconds']:.1f} times sooner through the relay")
