"""Our pause beside an engine's own reload from disk, on one server, in turns.

    python -m tests.tools.engine_pause vllm|sglang [--model HUB_ID|FOLDER|qwen3_next]

A name from the tests' zoo gives a random model of that architecture. Exits 1 unless writing the weights takes at most
a quarter of the reload's time, and following takes at most 0.15 of the model in extra host memory.
"""

import argparse
import contextlib
import itertools
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file, save_file

import refit
from refit.pipeline.cli.workloads import stepped
from refit.stages.engines.servers.updater import ServerUpdater
from refit.stages.weights.locations import locate
from tests.peers.engines import zoo
from tests.peers.engines.servers import KEY, SERVERS, until

SIGMA = 2e-6  # changes about 1% of SmolLM2's elements
LARGER = {"hidden_size": 1024, "intermediate_size": 2048, "moe_intermediate_size": 512, "vocab_size": 32000}
COLUMNS = ("writing, as a call", "pause to resume", "longest token gap")


class Timed:
    """Notes when the server is asked to pause and has resumed, and how long the install call takes."""

    def pause(self):
        self.before_pause()
        self.paused = time.perf_counter()
        super().pause()
        super().ask("status")  # SGLang says "paused" before its step has ended

    def ask(self, command, *rest, **arguments):
        start, answer = time.perf_counter(), super().ask(command, *rest, **arguments)
        if command == "install":
            self.writing = time.perf_counter() - start
        return answer

    def resume(self):
        super().resume()
        self.resumed = time.perf_counter()


class Client:
    """One streaming request, which is in flight from `begin` until after the update."""

    def __init__(self, server):
        self.times = []
        self.thread = threading.Thread(
            target=lambda: [self.times.append(time.perf_counter()) for _ in server.stream(8)]
        )

    def begin(self):
        self.thread.start()
        until(lambda: len(self.times) >= 2, "two tokens")

    def gaps(self):
        self.thread.join(120)
        return [later - earlier for earlier, later in zip(self.times, self.times[1:], strict=False)]


def random_model(kind, folder):
    """Wider than in the tests, and with more experts."""
    experts = {"num_experts": 32} if hasattr(zoo.CONFIGS[kind](), "num_experts") else {}
    zoo.trainer(kind, **LARGER, **experts).save_pretrained(folder)
    return folder


def flipping(weights):
    """Steps that each change the last bit of 1% of the elements."""
    while True:
        for tensor in weights.values():
            bits = tensor.view(-1).view(torch.int16)
            bits[torch.randint(len(bits), (len(bits) // 100,))] ^= 1
        yield weights


def resident(server):
    """The anonymous memory of all the server's processes, in bytes. A mapped checkpoint is page cache, and no part."""
    total = 0
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError, IndexError):
            if os.getpgid(int(status.parent.name)) == server.process.pid:
                total += 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status.read_text())[0])
    return total


def warm_up(server, weights, folder):
    """Follow a history of one small tensor, so that Refit's code and kernels are in memory before we measure."""
    name = min(weights, key=lambda name: abs(weights[name].numel() - 1024))
    with refit.publisher(uri := f"uri={folder}") as publisher:
        for step in (next(flipping({name: weights[name].clone()})), {name: weights[name]}):
            ServerUpdater(server.driver(), [uri]).update(publisher.publish(step).version)


def extra_memory(server, updates):
    """The most that the server holds while `updates` runs, above what it held before."""
    before, samples, running = resident(server), [], threading.Thread(target=updates)
    running.start()
    while running.is_alive():
        samples.append(resident(server))
        time.sleep(0.005)
    return max(samples) - before


def measure(engine, model, folder, rounds):
    source = random_model(model, folder / "model") if model in zoo.CONFIGS else locate(model)
    checkpoint = folder / "checkpoint"
    checkpoint.mkdir()
    shutil.copy(source / "config.json", checkpoint)
    overrides = [f"uri={folder / 'run'}", f"seed={source}"]
    rows, usual, inside = {"refit": [], "reload": []}, [], []
    with SERVERS[engine](folder) as server, refit.publisher(*overrides) as publisher:
        server.start(source)
        driver = type("Driver", (Timed, server.driver_class), {})(
            server.url, mode="keep" if engine == "vllm" else "in_place", flush=False, api_key=KEY
        )
        first = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
        warm_up(server, first, folder / "small")
        steps = flipping(first) if model in zoo.CONFIGS else stepped(first, SIGMA, 0)
        versions = [publisher.publish(weights).version for weights in itertools.islice(steps, 3)]
        plain = ServerUpdater(server.driver(), overrides)
        memory = extra_memory(server, lambda: list(map(plain.update, versions)))
        assert server.version() == versions[-1]
        updater = ServerUpdater(driver, overrides)
        for _, weights in zip(range(rounds + 1), steps, strict=False):
            published = publisher.publish(weights)
            save_file(dict(weights), checkpoint / "model.safetensors")  # it stays in the page cache

            client = Client(server)
            driver.before_pause = client.begin
            report = updater.update(published.version)
            rows["refit"].append((driver.writing, driver.resumed - driver.paused, max(client.gaps())))
            inside.append(report.write_seconds)
            ours = server.checksums() if len(inside) > rounds else None

            client = Client(server)
            driver.before_pause = client.begin
            driver.pause()
            start = time.perf_counter()
            server.load(checkpoint)
            writing = time.perf_counter() - start
            driver.resume()
            rows["reload"].append((writing, driver.resumed - driver.paused, max(client.gaps())))
            usual.append(median(client.gaps()))
        assert ours == server.checksums() and report.mirrored is None
    share = published.changed_bytes / published.total_bytes
    print(f"{engine}, {model}, {share:.2%} changed, medians of {rounds} rounds after a first; milliseconds")
    print(f"A usual token gap is {median(usual[1:]) * 1e3:.0f}. The rank writes for {median(inside[1:]) * 1e3:.1f}.")
    size = published.total_bytes
    print(f"Following took {memory / 1e6:.1f} MB more host memory at most: {memory / size:.3f} of {size / 1e6:.0f} MB.")
    medians = {way: [median(column) for column in zip(*times[1:], strict=True)] for way, times in rows.items()}
    return medians, memory / size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=SERVERS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found, memory = measure(arguments.engine, arguments.model, Path(folder), arguments.rounds)
    print(f"{'':20}{'refit':>8}{'reload':>8}{'ratio':>8}")
    for name, ours, theirs in zip(COLUMNS, found["refit"], found["reload"], strict=True):
        print(f"{name:20}{ours * 1e3:8.1f}{theirs * 1e3:8.1f}{theirs / ours:7.1f}x")
    return int(found["reload"][0] < 4 * found["refit"][0] or memory > 0.15)


if __name__ == "__main__":
    sys.exit(main())
