"""Benchmark of graph=nixl between two processes, beside a bare NIXL read and a gloo broadcast of the same bytes.

Each round runs every method once, so all meet the same noise. The bare read has our UCX settings.
"""

import math
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
import xxhash

from refit.pipeline import api
from refit.pipeline.cli import workloads
from refit.pipeline.errors import ConfigError, IntegrityError
from refit.pipeline.launch.local import LocalLauncher
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Place
from refit.pipeline.memory.bits import integers
from refit.pipeline.runtime.group import ALONE
from refit.stages.backends.control.server import Server
from refit.stages.backends.nixl.agent import HOST
from refit.stages.backends.nixl.exposure import Endpoint, LiveExposure, region_of, start_agent

_TRANSPORTS = {"tcp": "tcp,self", "default": "all"}  # UCX_TLS; by default, two local processes copy across memory
_METHODS = {"whole": (), "delta": ("diff=sparse", "encode=planes")}
_WAIT_S = 600.0


class _Side:
    """Rank 0 is the trainer and rank 1 the generator, which has one copy of the model for each method."""

    def __init__(self, address: str, size: float, tensors: int, density: float, place: Place) -> None:
        self._trains, self._opened = place.rank == 0, ExitStack()
        self._weights = workloads.synthetic(size, tensors)
        self._flat = torch.ones(sum(tensor.nbytes for tensor in self._weights.values()), dtype=torch.uint8)
        shared = ("graph=nixl", f"control.address={address}")
        self._ends: dict[str, Any] = {}
        if self._trains:
            self._sigma, self._random = workloads.sigma_for(self._weights, density), np.random.default_rng(0)
            self._exposure = LiveExposure([self._flat])
        else:
            self._targets = {name: {n: torch.zeros_like(t) for n, t in self._weights.items()} for name in _METHODS}
            self._agent = start_agent(serving=False, loopback=True)
            self._agent.add_window(0, *region_of(self._flat))
        for name, method_overrides in _METHODS.items():
            opener = api.publisher if self._trains else partial(api.subscriber, self._targets[name])
            self._ends[name] = self._opened.enter_context(
                opener(*shared, f"run={name}", *method_overrides, group=ALONE)
            )

    def endpoint(self) -> Endpoint:
        return self._exposure.endpoint

    def connect(self, endpoint: Endpoint) -> None:
        self._source = endpoint

    def step(self) -> None:
        workloads.step(self._weights, self._sigma, self._random)

    def publish(self, method: str) -> float:
        return self._ends[method].publish(self._weights).seconds

    def sync(self, method: str) -> dict[str, float]:
        start = time.perf_counter()
        report = self._ends[method].sync()
        return {
            "bytes": report.wire_bytes,
            "wire_seconds": report.wire_seconds,
            "generator_seconds": time.perf_counter() - start,
            "pause_seconds": report.pause_seconds,
        }

    def read_bare(self) -> dict[str, float]:
        source, places = self._source, np.array([(0, self._flat.nbytes)])
        remote, start = (np.array([source.regions[0].address]), HOST), time.perf_counter()
        self._agent.start_read(0, source.agent, source.metadata, remote, places)
        self._agent.poll(0, math.inf)  # the mesh's call has the deadline
        seconds = time.perf_counter() - start
        return {"bytes": self._flat.nbytes, "wire_seconds": seconds, "seconds": seconds}

    def broadcast(self) -> dict[str, float]:
        """Tensor by tensor into live weights, as trainers do it: all of it is pause, and nothing is checked."""
        dist.barrier()
        start = time.perf_counter()
        for tensor in self._weights.values():
            dist.broadcast(tensor.view(torch.uint8), 0)
        seconds = time.perf_counter() - start
        return {"bytes": self._flat.nbytes, "wire_seconds": seconds, "pause_seconds": seconds, "seconds": seconds}

    def hashes(self) -> set[str]:
        copies = [self._weights] if self._trains else self._targets.values()
        return {"".join(xxhash.xxh3_64_hexdigest(integers(t).numpy().data) for t in copy.values()) for copy in copies}

    def idle(self, seconds: float) -> float:
        """The share of a core that this process uses, with all its agents, heartbeats and children."""
        family = [parent := psutil.Process(), *parent.children()]
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(seconds)
        return (sum(sum(process.cpu_times()[:2]) for process in family) - before) / seconds

    def close(self) -> None:
        self._opened.close()


def measure(
    size: float = 256e6,
    tensors: int = 256,
    density: float = 0.01,
    steps: int = 7,
    idle_s: float = 3.0,
    transports: tuple[str, ...] = tuple(_TRANSPORTS),
) -> list[dict[str, Any]]:
    """A row of medians for each transport and method. `seconds` is from the trainer's call to the generator serving."""
    if steps < 1 or idle_s <= 0 or not transports or not set(transports) <= _TRANSPORTS.keys():
        raise ConfigError(f"bench: steps and idle_s must be above 0, and transports some of {list(_TRANSPORTS)}.")
    rows = []
    for transport in transports:
        launcher = LocalLauncher(prefix=["env", f"UCX_TLS={_TRANSPORTS[transport]}", "UCX_NET_DEVICES=lo"])
        with Server() as server, launcher:
            factory = partial(_Side, server.address, size, tensors, density)
            with Mesh(launcher, factory, {"side": 2}, within="side") as mesh:
                samples = _rounds(mesh, steps)
                idle = max(_call(mesh, "idle", idle_s))
        medians = {
            name: {key: median(s[key] for s in measured) for key in measured[0]} for name, measured in samples.items()
        }
        for method, typical in medians.items():
            row: dict[str, Any] = {"transport": transport, "method": method}
            row |= dict.fromkeys(medians["whole"]) | typical
            row["wire_speed_of_bare"] = _speed(typical) / _speed(medians["bare read"])
            row["time_of_whole"] = typical["seconds"] / medians["whole"]["seconds"]
            rows.append(row | {"idle_core_share": idle if method in _METHODS else None})
    return rows


def _rounds(mesh: Mesh, steps: int) -> dict[str, list[dict[str, float]]]:
    trainer, generator = mesh.slice(side=0), mesh.slice(side=1)
    _call(generator, "connect", *_call(trainer, "endpoint"))
    samples: dict[str, list[dict[str, float]]] = defaultdict(list)
    for _ in range(steps + 2):
        _call(trainer, "step")
        samples["bare read"] += _call(generator, "read_bare")
        samples["gloo broadcast"].append(_call(mesh, "broadcast")[1])
        for method in _METHODS:
            (published,), (synced,) = _call(trainer, "publish", method), _call(generator, "sync", method)
            samples[method].append(
                synced | {"trainer_seconds": published, "seconds": published + synced["generator_seconds"]}
            )
        sent, held = _call(mesh, "hashes")
        if sent != held:
            raise IntegrityError("bench: the generator does not hold the trainer's weights.")
    return {method: taken[2:] for method, taken in samples.items()}  # the first two connect, plan and load kernels


def _call(mesh: Mesh, method: str, *arguments: object) -> list[Any]:
    (values,) = mesh.call(method, *arguments).result(_WAIT_S).values()
    return values


def _speed(row: dict[str, float]) -> float:
    return row["bytes"] / row["wire_seconds"] if row["wire_seconds"] else 0.0
