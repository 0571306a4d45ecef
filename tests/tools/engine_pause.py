"""Our pause beside an engine's own reload from disk, on one server, in turns.

    python -m tests.tools.engine_pause vllm|sglang [--model HUB_ID|FOLDER|qwen3_next]

A name from the tests' zoo gives a random model of that architecture. `make bench ARGS=reload` runs it on both engines.
"""

import argparse
import itertools
import re
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
import torch
from safetensors.torch import load_file, save_file

import refit
from refit.pipeline.cli.bench.results import table_of_rows
from refit.pipeline.cli.workloads import stepped
from refit.stages.backends.weights.checkpoints import locate
from refit.stages.engines.servers.updater import ServerUpdater
from tests.peers.engines import zoo
from tests.peers.engines.servers import KEY, SERVERS, until

SIGMA = 2e-6  # changes about 1% of SmolLM2's elements
LARGER = {"hidden_size": 1024, "intermediate_size": 16384, "moe_intermediate_size": 512, "vocab_size": 32000}
LARGER |= dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts"], 32)
TIMES = ("write_seconds", "pause_seconds", "token_gap_seconds")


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
        self.server, self.times = server, []
        self.thread = threading.Thread(
            target=lambda: [self.times.append(time.perf_counter()) for _ in server.stream(8)]
        )

    def begin(self):
        self.thread.start()
        until(lambda: len(self.times) >= 2 or not self.thread.is_alive(), "two tokens")
        assert len(self.times) >= 2, self.server.log.read_text()[-6000:]

    def gaps(self):
        self.thread.join(120)
        return [later - earlier for earlier, later in zip(self.times, self.times[1:], strict=False)]


def random_model(kind, folder):
    """A checkpoint of some 300 MB: wider than in the tests, and with more experts."""
    config = zoo.CONFIGS[kind]().get_text_config()
    sizes = {key: value for key, value in LARGER.items() if hasattr(config, key)}
    sizes |= {"intermediate_size": 512} if kind == "gpt_oss" else {}  # which is that of each expert
    return zoo.history(kind, folder, 1, **sizes)[1][0]


def weights_of(checkpoint):
    return {name: t.clone() for path in checkpoint.glob("*.safetensors") for name, t in load_file(path).items()}


def flipping(weights):
    """Steps that each change 1% of the elements: their last bit, or in FP8, where that could give NaN, their sign."""
    while True:
        for tensor in weights.values():
            octets = tensor.view(-1, 1).view(torch.uint8)[:, 0]
            octets[torch.randint(len(octets), (len(octets) // 100,))] ^= 1 if tensor.element_size() > 1 else 128
        yield weights


def resident(pids):
    """The anonymous memory of these processes, in bytes. A mapped checkpoint is page cache, and no part of it."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return 1024 * sum(int(found) for status in statuses for found in re.findall(r"RssAnon:\s*(\d+)", status))


def processes_of(server):
    return [server.process.pid, *(child.pid for child in psutil.Process(server.process.pid).children(recursive=True))]


def warming_up(weights, folder):
    """A history of one small tensor, to follow so that Refit's code and kernels are in memory before we measure."""
    name = min((name for name in weights if "norm" in name), key=lambda name: abs(weights[name].numel() - 1024))
    with refit.publisher(uri := f"uri={folder}") as publisher:
        steps = next(flipping({name: weights[name].clone()})), {name: weights[name]}
        return [uri, "install.partial=true"], [publisher.publish(step).version for step in steps]


def extra_memory(pids, update, versions):
    """The most that the processes hold while they go through `versions`, above what they held before."""
    samples, done = [resident(pids)], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(resident(pids))

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            assert all(update(version).in_place >= 0.99 for version in versions)
        finally:
            done.set()
        sampling.result()
    return max(samples) - samples[0]


def measure(engines, model, rounds):
    """For each engine, a row for Refit and one for its own reload, with the medians of `rounds` after a first."""
    with tempfile.TemporaryDirectory(prefix="refit-bench-") as name:
        folder, is_random = Path(name), model in zoo.CONFIGS
        source = random_model(model, folder / "model") if is_random else locate(model)
        stepping = flipping if is_random else lambda weights: stepped(weights, SIGMA, 0)
        return [row for engine in engines for row in _take_turns(engine, source, stepping, folder / engine, rounds)]


def _take_turns(engine, source, stepping, folder, rounds):
    checkpoint = folder / "checkpoint"
    checkpoint.mkdir(parents=True)
    shutil.copy(source / "config.json", checkpoint)
    overrides, times = [f"uri={folder / 'run'}", f"seed={source}"], {"Refit": [], "its own reload": []}
    with SERVERS[engine](folder) as server, refit.publisher(*overrides) as publisher:
        server.start(source)
        driver = type("Driver", (Timed, server.driver_class), {})(
            server.url, mode="keep" if engine == "vllm" else "in_place", flush=False, api_key=KEY
        )
        first = weights_of(source)
        small, versions = warming_up(first, folder / "small")
        list(map(ServerUpdater(server.driver(), small).update, versions))
        steps = stepping(first)
        versions = [publisher.publish(weights).version for weights in itertools.islice(steps, 3)]
        memory = extra_memory(processes_of(server), ServerUpdater(server.driver(), overrides).update, versions)
        updater = ServerUpdater(driver, overrides)
        for number, weights in enumerate(itertools.islice(steps, rounds + 1)):
            published = publisher.publish(weights)
            save_file(dict(weights), checkpoint / "model.safetensors")  # it stays in the page cache

            client = Client(server)
            driver.before_pause = client.begin
            report = updater.update(published.version)
            times["Refit"].append((driver.writing, driver.resumed - driver.paused, max(client.gaps())))
            ours = server.checksums() if number == rounds else None

            client = Client(server)
            driver.before_pause = client.begin
            driver.pause()
            start = time.perf_counter()
            server.load(checkpoint)
            writing = time.perf_counter() - start
            driver.resume()
            times["its own reload"].append((writing, driver.resumed - driver.paused, max(client.gaps())))
        assert ours == server.checksums() and report.mirrored is None and not report.repaired
    facts = {"total_bytes": published.total_bytes, "changed_bytes": published.changed_bytes, "rounds": rounds}
    return [
        {"engine": driver.NAME, "way": way, **dict(zip(TIMES, map(median, zip(*each[1:], strict=True)), strict=True))}
        | {"memory_bytes": memory if way == "Refit" else None, **facts}
        for way, each in times.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=SERVERS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(table_of_rows(measure([arguments.engine], arguments.model, arguments.rounds)))


if __name__ == "__main__":
    main()
