"""Benchmark of graph=nixl between two processes, beside a bare NIXL read and a gloo broadcast of the same bytes.

Each round runs every method once, so all meet the same noise. The bare read has our UCX settings.
"""

import math
import time
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import psutil
import torch
import torch.distributed as dist

from refit.pipeline import api
from refit.pipeline.cli.bench import results
from refit.pipeline.cli.workloads import Count, Figures, Hashes, Held, Positive, Workload
from refit.pipeline.errors import IntegrityError
from refit.pipeline.launch.local import LocalLauncher
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Place
from refit.pipeline.runtime.group import ALONE
from refit.stages.backends.control.server import Server
from refit.stages.backends.nixl.agent import HOST
from refit.stages.backends.nixl.transport import Endpoint, LiveExposure, region_of, start_agent

_TRANSPORTS = {"tcp": "tcp,self", "default": "all"}  # UCX_TLS; by default, two local processes copy across memory
_METHODS = {"whole": (), "delta": ("diff=sparse", "encode=planes")}


class _Side(ExitStack):
    """Rank 0 is the trainer and rank 1 the generator, which has one copy of the model for each method."""

    def __init__(self, address: str, workload: Workload, place: Place) -> None:
        super().__init__()
        self._held = Held(0, 1, "cpu")
        self._steps = workload.steps(self._held)
        self.step()
        self._flat = torch.ones(self._held.nbytes, dtype=torch.uint8)  # for the bare read
        if place.rank == 0:
            self.exposure = LiveExposure([self._flat])
        else:
            self._agent = start_agent(serving=False, loopback=True, regions=[region_of(self._flat)])
        self._ends: dict[str, Any] = {}
        self._copies = {method: self._held if place.rank == 0 else Held(0, 1, "cpu") for method in _METHODS}
        for method, held in self._copies.items():
            if place.rank:
                held.add_zeros(self._held.specs)
            open_end = partial(api.subscriber, held.tensors) if place.rank else api.publisher
            overrides = ("graph=nixl", f"control.address={address}", f"run={method}", *_METHODS[method])
            self._ends[method] = self.enter_context(open_end(*overrides, group=ALONE))

    def step(self) -> None:
        next(self._steps)

    def publish(self, method: str) -> float:
        return self._ends[method].publish(self._held.tensors).seconds

    def sync(self, method: str) -> dict[str, float]:
        start = time.perf_counter()
        report = self._ends[method].sync()
        return {
            "bytes": report.wire_bytes,
            "wire_seconds": report.wire_seconds,
            "generator_seconds": time.perf_counter() - start,
            "pause_seconds": report.pause_seconds,
        }

    def read_bare(self, source: Endpoint) -> dict[str, float]:
        window, start = region_of(self._flat), time.perf_counter()
        self._agent.start_read(window, source.agent, source.metadata, HOST, [source.regions[0].address, 0, window.size])
        self._agent.poll(window, math.inf)  # the mesh's call has the deadline
        seconds = time.perf_counter() - start
        return {"bytes": self._flat.nbytes, "wire_seconds": seconds, "seconds": seconds}

    def broadcast(self) -> dict[str, float]:
        """Tensor by tensor into live weights, as trainers do it: all of it is pause, and nothing is checked."""
        dist.barrier()
        start = time.perf_counter()
        for tensor in self._held.tensors.values():
            dist.broadcast(tensor.view(torch.uint8), 0)
        seconds = time.perf_counter() - start
        return {"bytes": self._flat.nbytes, "wire_seconds": seconds, "pause_seconds": seconds, "seconds": seconds}

    def hashes(self) -> list[Hashes]:
        return [held.hashes(1) for held in self._copies.values()]

    def idle(self, seconds: float) -> float:
        """The share of a core that this process uses, with all its agents, heartbeats and children."""
        family = [parent := psutil.Process(), *parent.children()]
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(seconds)
        return (sum(sum(process.cpu_times()[:2]) for process in family) - before) / seconds


def measure(
    size: Positive = 256e6,
    tensors: Count = 256,
    density: Positive = 0.01,
    steps: Count = 7,
    idle_s: Positive = 3.0,
    transports: Annotated[tuple[Literal["tcp", "default"], ...], msgspec.Meta(min_length=1)] = ("tcp", "default"),
) -> list[Figures]:
    """A row of medians for each transport and method. `seconds` is from the trainer's call to the generator serving."""
    workload = Workload(size=size, tensors=tensors, density=density)
    rows = []
    for transport in transports:
        launcher = LocalLauncher(prefix=["env", f"UCX_TLS={_TRANSPORTS[transport]}", "UCX_NET_DEVICES=lo"])
        with Server() as server, Mesh(launcher, partial(_Side, server.address, workload), {"tp": 2}) as mesh:
            medians = results.medians(_rounds(mesh, steps), "method")
            idle = max(mesh.ask("idle", idle_s))
        for method, typical in medians.items():
            row = {"transport": transport} | dict.fromkeys(medians["whole"]) | typical
            row["wire_speed_of_bare"] = _speed(typical) / _speed(medians["bare read"])
            row["time_of_whole"] = typical["seconds"] / medians["whole"]["seconds"]
            rows.append(row | {"idle_core_share": idle if method in _METHODS else None})
    return rows


def _rounds(mesh: Mesh, steps: int) -> list[Figures]:
    trainer, generator = mesh.slice(tp=0), mesh.slice(tp=1)
    [endpoint] = trainer.ask(lambda side: side.exposure.endpoint)
    rows = []
    for number in range(steps + 2):
        trainer.ask("step")
        measured = {"bare read": generator.ask("read_bare", endpoint)[0], "gloo broadcast": mesh.ask("broadcast")[1]}
        for method in _METHODS:
            [published], [synced] = trainer.ask("publish", method), generator.ask("sync", method)
            seconds = published + synced["generator_seconds"]
            measured[method] = synced | {"trainer_seconds": published, "seconds": seconds}
        sent, held = mesh.ask("hashes")
        if sent != held:
            raise IntegrityError("bench: the generator does not hold the trainer's weights.")
        if number >= 2:  # the first two connect, plan and load kernels
            rows += [{"method": method} | figures for method, figures in measured.items()]
    return rows


def _speed(row: dict[str, float]) -> float:
    return row["bytes"] / row["wire_seconds"] if row["wire_seconds"] else 0.0
