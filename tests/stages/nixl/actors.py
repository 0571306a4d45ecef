"""Trainers and generators of a small model, in this process or in one that a test can kill or freeze."""

import multiprocessing
import os
import signal
import time
from contextlib import ExitStack, suppress
from multiprocessing import forkserver

import psutil
import torch
import torch.distributed as dist

import refit
from refit.pipeline.config.build import open_subscriber
from refit.pipeline.config.compose import compose
from refit.stages.backends.control.server import Server
from tests.peers.namespaces import settle_on

SHAPES = {"embed": (301, 512), "up": (512, 256), "down": (64, 2048), "norm": (255,), "few": (2, 3), "none": (0, 4)}
SMALL = ("chunk_bytes=65536", "transfer.window_bytes=131072", "workers=2")
DELTAS = ("diff=sparse", "encode=planes")
_WAIT_S = 120


def weights(step):
    """Each step changes about one element in a hundred. Other hundreds of steps are other models."""
    random = torch.Generator().manual_seed(step // 100)
    made = {name: torch.randn(shape, generator=random).bfloat16() for name, shape in SHAPES.items()}
    made["norm"] = made["norm"].float()
    for _ in range(step % 100):
        for tensor in made.values():
            tensor[torch.rand(tensor.shape, generator=random) < 0.01] *= 1.01
    return made


TOTAL = sum(tensor.nbytes for tensor in weights(0).values())


def boxes(tensors, rank, ranks, columns=()):
    """This rank's rows of each tensor, or its columns of those named."""
    shards = []
    for name, tensor in tensors.items():
        dim = int(name in columns)
        parts = tensor.tensor_split(ranks, dim)
        offset = [0] * tensor.dim()
        offset[dim] = sum(part.shape[dim] for part in parts[:rank])
        shards.append(refit.Shard(name, parts[rank].contiguous(), tuple(tensor.shape), tuple(offset)))
    return shards


def _group(rendezvous, rank, ranks):
    return refit.Group(dist.FileStore(rendezvous, -1), rank, ranks) if ranks > 1 else refit.ALONE


class Plane:
    def __init__(self, address):
        self._server = Server(address, allow_anonymous=True).__enter__()

    def address(self):
        return self._server.address


class Trainer:
    def __init__(self, overrides, rendezvous=None, rank=0, ranks=1):
        self.publisher = refit.publisher(*overrides, group=_group(rendezvous, rank, ranks))
        self._place = rank, ranks

    def publish(self, step, version=None):
        return self.publisher.publish(boxes(weights(step), *self._place), version).version

    def close(self):
        self.publisher.close()


class Generator(refit.Engine):
    """`midway` is called once, when the first window of the next read has arrived."""

    def __init__(self, overrides, rendezvous=None, rank=0, ranks=1, strided=False, device="cpu"):
        self._place, self.paused, self.midway = (rank, ranks, ("down",)), False, None
        self.boxes = [
            shard._replace(
                tensor=_strided(shard.tensor, device) if strided else torch.zeros_like(shard.tensor, device=device)
            )
            for shard in boxes(weights(0), *self._place)
        ]
        group = _group(rendezvous, rank, ranks)
        self.subscriber = open_subscriber(self, compose(overrides), group=group, progress=self._progress)

    def _progress(self, activity, done, total):
        if activity == "transfer" and self.midway:
            midway, self.midway = self.midway, None
            midway()

    def shards(self, schema):
        return self.boxes

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False

    def sync(self, version=None):
        """The bytes that came from each kind of source, and whether a plan was made."""
        report = self.subscriber.sync(version)
        rows = {row["stage"]: row["bytes"] for row in report.metrics.to_pylist()}
        sources = {
            "store" if name == "transfer" else name: rows[name]
            for name in rows.keys() & {"peer", "trainer", "transfer"}
        }
        self.report, self.planned = report, "plan" in rows
        return sources

    def attempt(self):
        """Sync, whatever comes of it; then the version that it claims, and whether the engine is paused."""
        with suppress(refit.RefitError):
            self.subscriber.sync()
        return self.subscriber.version, self.paused

    def is_blank(self):
        return not any(shard.tensor.any() for shard in self.boxes)

    def was_planned(self):
        return self.planned

    def holds(self, step):
        expected = boxes(weights(step), *self._place)
        return all(torch.equal(own.tensor.cpu(), other.tensor) for own, other in zip(self.boxes, expected, strict=True))

    def serves(self, version, step):
        return self.subscriber.version == version and not self.paused and self.holds(step)

    def drift(self):
        self.boxes[1].tensor[3, 3] += 1

    def stop_midway(self):
        self.midway = lambda: os.kill(os.getpid(), signal.SIGSTOP)


def _strided(like, device):
    """Zeros that lie in every other column of a transposed matrix."""
    if like.dim() < 2:
        return torch.zeros_like(like, device=device)
    return torch.zeros(like.shape[1], 2 * like.shape[0], dtype=like.dtype, device=device).t()[1::2]


def start_forkserver():
    """It outlives the test that starts it, so that must not happen inside a network namespace."""
    multiprocessing.set_forkserver_preload([__name__, "refit.pipeline.api", "refit.stages.transfer.nixl"])
    forkserver.ensure_running()


def _run(connection, environment, host, kind, arguments, options):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    if host:
        settle_on(host)
    with suppress(EOFError):
        actor = kind(*arguments, **options)
        while True:
            method, given = connection.recv()
            try:
                connection.send((getattr(actor, method)(*given), None))
            except Exception as error:
                connection.send((None, error))


class Remote:
    """`kind(*arguments, **options)` in a process of its own, on the network namespace `host`."""

    def __init__(self, kind, *arguments, host=None, **options):
        start_forkserver()
        context = multiprocessing.get_context("forkserver")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(theirs, dict(os.environ), host, kind, arguments, options))
        self._process.start()
        theirs.close()
        self.process = psutil.Process(self._process.pid)

    def start(self, method, *arguments):
        self._connection.send((method, arguments))

    def finished(self, wait_s=0):
        return self._connection.poll(wait_s)

    def result(self):
        assert self.finished(_WAIT_S), "no answer"
        value, error = self._connection.recv()
        if error:
            raise error
        return value

    def __call__(self, method, *arguments):
        self.start(method, *arguments)
        return self.result()

    def server(self):
        """The process that serves a trainer's memory."""
        (child,) = (child for child in self.process.children() if child.status() != psutil.STATUS_ZOMBIE)
        return child

    def close(self):
        with suppress(psutil.NoSuchProcess):
            kill(*self.process.children(), self.process)
        self._process.join()
        self._connection.close()


def until(condition):
    deadline = time.monotonic() + _WAIT_S
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def _threads_are(process, *states):
    with suppress(psutil.NoSuchProcess):
        return all(psutil.Process(thread.id).status() in states for thread in process.threads())
    return not process.is_running()


def stopped(process):
    until(lambda: _threads_are(process, psutil.STATUS_STOPPED))


def freeze(*processes):
    for process in processes:
        process.suspend()
        stopped(process)


def kill(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: all(_threads_are(process, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) for process in processes))


class Scene(ExitStack):
    """One run on a control plane, and all who take part in it."""

    def __init__(self, address, run):
        super().__init__()
        self.run = run
        self._shared = ("graph=nixl", f"control.address={address}", f"run={run}", "timeout_s=60", *SMALL)

    def _overrides(self, own):
        return list({override.partition("=")[0]: override for override in (*self._shared, *own)}.values())

    def local(self, kind, *overrides, **options):
        actor = kind(self._overrides(overrides), **options)
        self.callback(actor.subscriber.close if kind is Generator else actor.close)
        return actor

    def remote(self, kind, *overrides, **options):
        actor = Remote(kind, self._overrides(overrides), **options)
        self.callback(actor.close)
        return actor


def together(actors, method, *arguments):
    for actor in actors:
        actor.start(method, *arguments)
    return [actor.result() for actor in actors]
