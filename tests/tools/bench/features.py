"""Each feature through each interface, through a folder. Every time includes the generator's wait for the announcement.

`make bench ARGS=features` runs the cases that have targets, and `ARGS=matrix` runs them all. To choose cases, run this
module. It calls Refit only by its public names and commands, so it can also measure an earlier release.
"""

import argparse
import copy
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import refit
from refit.pipeline.cli import workloads
from refit.pipeline.cli.terminal import table

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Llamas with sizes that nothing was tuned on: hidden, intermediate, layers, key-value heads, vocabulary.
LLAMAS = {"small": (192, 521, 3, 1, 1009), "large": (1344, 3571, 18, 7, 30_011)}
MODELS = ("small", "SmolLM2", "large")
DENSITIES = (0.001, 0.01, 0.1)
INTERFACES = ("module", "mapping", "iterator", "command", "server")
FEATURES = {  # each with the interfaces that it has
    "bf16": INTERFACES,
    "fp32 masters": INTERFACES,
    "fp8": INTERFACES[:-1],  # an engine's FP8 kernels need a GPU
    "merged LoRA": ("module", "server"),
    "one behind": INTERFACES,
    "two behind": INTERFACES,
    "waking": INTERFACES,
    "inspect": ("command",),
}
OVERRIDES = {"fp32 masters": ["capture.dtype=bfloat16"], "fp8": ["capture=fp8"]}
BEHIND = {"one behind": 1, "two behind": 2}
REFIT = [sys.executable, "-m", "refit.pipeline.cli"]
WARM_UP, IDLE_S, PATIENCE_S = 3, 8.0, 300
SETTLE_S = 0.05  # torch's threads spin for a while after their work, and would take the cores
THREADS = min(len(os.sched_getaffinity(0)), 8)


class Case(NamedTuple):
    model: str
    feature: str
    interface: str = "module"
    density: float = 0.01


def cases(models=MODELS, features=FEATURES, interfaces=INTERFACES, densities=DENSITIES):
    """Waking and inspecting do not depend on the density, so they take only the first."""
    return [
        case
        for case in itertools.starmap(Case, itertools.product(models, features, interfaces, densities))
        if case.interface in FEATURES[case.feature]
        and (case.feature not in ("waking", "inspect") or case.density == densities[0])
    ]


WITH_TARGETS = [
    *cases(["SmolLM2"], ["bf16"], ["module"]),
    *cases(["SmolLM2"], list(FEATURES)[1:-1], ["module"], [0.01]),
    Case("SmolLM2", "inspect", "command"),
]


def _figure(rows, key, feature, over="copy_seconds", density=0.01):
    """A figure of one case on SmolLM2, as a ratio to another figure of that case."""
    case = Case("SmolLM2", feature, "command" if feature == "inspect" else "module", density)
    row = next(row for row in rows if case._asdict().items() <= row.items())
    return row[key] / (row[over] if over else 1)


def _two_behind(rows):
    return _figure(rows, "generator_seconds", "two behind") / _figure(rows, "generator_seconds", "one behind")


TARGETS = [  # a claim, its figure from the rows, and the most that it may be
    ("fp32 masters: trainer blocked, in copies", lambda rows: _figure(rows, "stage_seconds", "fp32 masters"), 2.5),
    ("capture=fp8: trainer blocked, in copies", lambda rows: _figure(rows, "stage_seconds", "fp8"), 4),
    ("Merged LoRA: trainer blocked, in copies", lambda rows: _figure(rows, "stage_seconds", "merged LoRA"), 8),
    ("0.1% changed: end to end, in copies", lambda rows: _figure(rows, "seconds", "bf16", density=0.001), 2.5),
    ("10% changed: end to end, in copies", lambda rows: _figure(rows, "seconds", "bf16", density=0.1), 12),
    ("Two versions behind, against one", _two_behind, 1.6),
    ("Waking after 8 s idle, in seconds", lambda rows: _figure(rows, "waking_seconds", "waking", None), 0.03),
    ("inspect, against importing torch", lambda rows: _figure(rows, "seconds", "inspect", "import_seconds"), 0.6),
]


class Model:
    """A bf16 language model, and what its cases share."""

    def __init__(self, name, folder, stack):
        from transformers import AutoModelForCausalLM, LlamaConfig

        self.folder, self._stack, self._states = folder, stack, {}
        if name in LLAMAS:
            hidden, intermediate, layers, shared_heads, vocabulary = LLAMAS[name]
            config = LlamaConfig(
                hidden_size=hidden,
                intermediate_size=intermediate,
                num_hidden_layers=layers,
                num_attention_heads=hidden // 64,
                num_key_value_heads=shared_heads,
                vocab_size=vocabulary,
            )
            torch.manual_seed(0)
            self.module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        else:
            self.module = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
        self.weights = {name: tensor.detach() for name, tensor in self.module.named_parameters()}
        self.total_bytes = sum(tensor.nbytes for tensor in self.weights.values())

    def copy(self, dtype=torch.bfloat16):
        return copy.deepcopy(self.module).to(dtype).requires_grad_(False)

    def steps(self, density):
        """The step's size, and the weights before and after each of two steps."""
        if density not in self._states:
            sigma = workloads.sigma_for(self.weights, density)
            later = itertools.islice(workloads.stepped(self.weights, sigma), 2)
            self._states = {density: (sigma, [self.weights, *later])}
        return self._states[density]

    @cached_property
    def copy_seconds(self):
        """The fastest of 40 copies into memory that exists, on as many threads as Refit takes."""
        flat = (tensor.view(-1).view(torch.uint8) for tensor in self.weights.values())
        sources = [piece.numpy() for tensor in flat for piece in tensor.split(16 << 20)]
        targets = [piece.copy() for piece in sources]
        with ThreadPoolExecutor(THREADS) as threads:
            return min(_seconds(lambda: list(threads.map(np.copyto, targets, sources))) for _ in range(40))

    @cached_property
    def server(self):
        from tests.peers.engines.servers import Vllm

        self.module.save_pretrained(self.folder / "served")
        return self._stack.enter_context(Vllm(self.folder)).start(self.folder / "served")


class Trainer:
    """Goes back and forth between three sets of weights, so that a step costs little and is always alike."""

    def __init__(self, case, model, overrides, folder, stack):
        self._case, self._overrides, self._checkpoint = case, overrides, folder / "step"
        self._module = model.copy(torch.float32 if case.feature == "fp32 masters" else torch.bfloat16)
        sigma, states = model.steps(case.density)
        if case.feature == "merged LoRA":
            self._module, states = _with_adapter(self._module, sigma)
        self._states = itertools.cycle(states[number] for number in (1, 2, 1, 0))  # two steps never cancel out
        self._tensors = dict(self._module.named_parameters())
        if case.interface == "command":
            model.module.config.save_pretrained(self._checkpoint)
        else:
            self._publisher = stack.enter_context(refit.publisher(*overrides))

    @torch.no_grad()
    def step(self):
        for name, tensor in next(self._states).items():
            self._tensors[name].copy_(tensor)
        if self._case.interface == "command":
            save_file(self._tensors, self._checkpoint / "model.safetensors")

    def publish(self, version):
        """Gives when the trainer was free, and the bytes sent if it is told them."""
        if self._case.interface == "command":
            _run(*REFIT, "publish", f"checkpoint={self._checkpoint}", f"version={version}", *self._overrides)
            return time.perf_counter(), None
        forms = {"mapping": self._tensors, "iterator": iter(self._tensors.items())}
        future = self._publisher.publish_async(forms.get(self._case.interface, self._module), version)
        return time.perf_counter(), future.result(PATIENCE_S).wire_bytes


def _with_adapter(module, sigma, rank=16):
    """A rank-16 adapter on every linear layer, and three of its states whose merged weights are `sigma` apart."""
    import peft

    torch.manual_seed(0)
    adapted = peft.get_peft_model(module, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    tensors, states = dict(adapted.named_parameters()), [{}, {}, {}]
    for name in (name for name in tensors if "lora_B" in name):
        size = sigma / (rank**0.5 * float(tensors[name.replace("lora_B", "lora_A")].detach().std()))
        value = 300 * size * torch.randn_like(tensors[name])  # well into a run
        for state in states:
            state[name] = value = value + size * torch.randn_like(value)
    return adapted, states


class Tensors(refit.Engine):
    """Plain tensors of whatever shapes and types were published."""

    _DTYPES = (("BF16", torch.bfloat16), ("F32", torch.float32), ("F8_E4M3", torch.float8_e4m3fn))
    _shards = ()

    def shards(self, schema):
        self._shards = self._shards or [
            refit.Shard(name, torch.zeros(shape, dtype=dict(self._DTYPES)[dtype]))
            for name, dtype, shape in zip(schema.names, schema.dtypes, schema.shapes, strict=True)
        ]
        return self._shards


class Subscribed:
    """A generator on a thread of this process. It gives the time at which it woke, too."""

    def __init__(self, target, uri, stack):
        self._subscriber = stack.enter_context(refit.subscriber(target, uri))
        self._thread = stack.enter_context(ThreadPoolExecutor(1))

    def expect(self, version):
        return self._thread.submit(self._reach, version)

    def _reach(self, version):
        assert self._subscriber.wait(PATIENCE_S)
        woken = time.perf_counter()
        assert self._subscriber.sync().version == version
        return woken, time.perf_counter()

    def held(self):
        """It does nothing until it expects a version."""
        return nullcontext()


class Followed:
    """A command that follows the history, and `current()`, which gives the version that it has installed."""

    def __init__(self, arguments, current, stack):
        self._process = stack.enter_context(subprocess.Popen([*REFIT, *arguments], **_QUIET))
        stack.callback(self._process.kill)
        self._current, self._thread = current, stack.enter_context(ThreadPoolExecutor(1))

    def expect(self, version):
        return self._thread.submit(self._reach, version)

    def _reach(self, version):
        deadline = time.monotonic() + PATIENCE_S
        while str(self._current()).partition("@")[0] != version:
            assert self._process.poll() is None, f"{self._process.args} failed; run it to see why"
            assert time.monotonic() < deadline, f"{self._process.args} did not reach {version}"
            time.sleep(0.005)
        return None, time.perf_counter()

    @contextmanager
    def held(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


def _generator(case, model, uri, folder, stack):
    if case.interface == "command":
        out = folder / "pulled"
        return Followed(["pull", uri, f"out={out}", "follow=true"], partial(_pulled_version, out), stack)
    if case.interface == "server":
        arguments = ["follow", uri, "engine=vllm", f"engine.url={model.server.url}"]
        return Followed(arguments, model.server.version, stack)
    return Subscribed(model.copy() if case.interface == "module" and case.feature != "fp8" else Tensors(), uri, stack)


def _pulled_version(out):
    if not (out / "model.safetensors").exists():
        return None
    with safe_open(out / "model.safetensors", "pt") as file:
        return file.metadata()["refit.version"]


def _timed_step(trainer, generator, versions, behind, idle_s):
    """With `behind`, the generator is held until that many versions are there."""
    with generator.held() if behind else nullcontext():
        for version in itertools.islice(versions, behind or 1):
            trainer.step()
            arrival = None if behind else generator.expect(version)
            time.sleep(idle_s)
            start = time.perf_counter()
            free, sent = trainer.publish(version)
        published = time.perf_counter()
    woken, installed = (arrival or generator.expect(version)).result()
    return {
        "wire_bytes": sent,
        "stage_seconds": free - start,
        "waking_seconds": max(woken - published, 0.0) if woken and not behind else None,
        "generator_seconds": max(installed - published, 0.0),  # it may be done before the trainer is
        "seconds": installed - start,
    }


def _measure(case, model, steps, overrides):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=model.folder)))
        uri, versions = f"uri={folder / 'run'}", (f"{folder.name}-{number}" for number in itertools.count())
        settings = [uri, "snapshot.mode=never", *OVERRIDES.get(case.feature, ()), *overrides]
        if case.feature == "inspect":
            trainer = Trainer(case._replace(interface="module"), model, settings, folder, stack)
            for version in itertools.islice(versions, 3):
                trainer.step()
                trainer.publish(version)
            commands = {"seconds": [*REFIT, "inspect", uri], "import_seconds": [sys.executable, "-c", "import torch"]}
            return [
                {key: _seconds(partial(_run, *line)) for key, line in commands.items()} for _ in range(min(steps, 3))
            ]
        sides = Trainer(case, model, settings, folder, stack), _generator(case, model, uri, folder, stack)
        step = partial(_timed_step, *sides, versions, BEHIND.get(case.feature))
        for _ in range(WARM_UP):
            step(SETTLE_S)
        # The idle times differ, so that the steps fall at different points between two polls.
        if case.feature == "waking":
            return [step(IDLE_S + 0.17 * number) for number in range(min(steps, 3))]
        return [step(SETTLE_S * (1 + number / steps)) for number in range(steps)]


def measure(chosen, steps=7, overrides=()):
    """A row of medians for each case."""
    rows = []
    torch.set_num_threads(THREADS)
    for name, group in itertools.groupby(chosen, lambda case: case.model):
        with ExitStack() as stack:
            model = Model(name, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-bench-"))), stack)
            for case in sorted(group, key=lambda case: case.density):
                found = _measure(case, model, steps, overrides)
                known = [key for key, value in found[0].items() if value is not None]
                row = dict.fromkeys(_FIGURES) | {key: median(each[key] for each in found) for key in known}
                rows.append(
                    case._asdict() | row | {"total_bytes": model.total_bytes, "copy_seconds": model.copy_seconds}
                )
                print(*case, f"{row['seconds']:.3f} s", sep=", ", flush=True)
    print(table(HEADER, list(map(line, rows)), left=3), flush=True)
    return rows


_FIGURES = ("wire_bytes", "stage_seconds", "waking_seconds", "generator_seconds", "seconds", "import_seconds")
_TIMES = {"stage_seconds": "Trainer blocked", "generator_seconds": "From publish to install", "seconds": "End to end"}
HEADER = ["Model", "Feature", "Interface", "Changed", "Sent", "Waking", *_TIMES.values()]


def line(row):
    """A row as text. In brackets are its times in copies of the model."""
    times = [
        "" if row[key] is None else f"{row[key] * 1e3:,.0f} ms ({row[key] / row['copy_seconds']:.1f})" for key in _TIMES
    ]
    sent = "" if row["wire_bytes"] is None else f"{row['wire_bytes'] / 1e6:,.2f} MB"
    waking = "" if row["waking_seconds"] is None else f"{row['waking_seconds'] * 1e3:,.0f} ms"
    return [row["model"], row["feature"], row["interface"], f"{100 * row['density']:g}%", sent, waking, *times]


_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr


def _seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="With no choice, the cases that have targets run.")
    for flag, legal in (("models", MODELS), ("features", FEATURES), ("interfaces", INTERFACES)):
        parser.add_argument(f"--{flag}", nargs="+", choices=list(legal), default=argparse.SUPPRESS)
    parser.add_argument("--densities", nargs="+", type=float, default=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, default=7)
    choices = vars(parser.parse_args())
    steps = choices.pop("steps")
    rows = measure(cases(**choices) if choices else WITH_TARGETS, steps)
    if not choices:
        lines = [[claim, f"{most}", f"{ratio(rows):.3f}"] for claim, ratio, most in TARGETS]
        print(f"\n{table(['', 'at most', 'measured'], lines)}")


if __name__ == "__main__":
    main()
