"""Real gloo processes for a fraction of a second each: they are forked from one that has done the slow imports."""

import atexit
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist

from refit.pipeline.geometry.tensors import INTEGERS

DEADLINE_S = 240


class Job:
    """`function(*arguments)` on `size` processes that share a default gloo group, and import from `packages` too."""

    def __init__(self, size, function, *arguments, packages=None):
        server = _server(packages)
        self._folder = tempfile.TemporaryDirectory()
        self._results = [Path(self._folder.name, str(rank)) for rank in range(size)]
        server.send_bytes(pickle.dumps((function, arguments, self._results, dict(os.environ))))
        assert server.poll(DEADLINE_S), "the process that forks ranks did not answer"
        self._pids = server.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid, result in zip(self._pids, self._results, strict=True):
            if not result.exists():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._folder.cleanup()

    def result(self):
        """What each rank returned. The first exception on any rank fails the test."""
        values, deadline = {}, time.monotonic() + DEADLINE_S
        while len(values) < len(self._results):
            assert time.monotonic() < deadline, f"only ranks {sorted(values)} finished\n{self._stacks()}"
            time.sleep(0.01)
            for rank, path in enumerate(self._results):
                if rank not in values and path.exists():
                    failure, values[rank] = pickle.loads(path.read_bytes())
                    assert failure is None, f"rank {rank}: {failure}"
        return [values[rank] for rank in range(len(values))]

    def _stacks(self):
        """Where each rank that has no result crashed, or is now."""
        unfinished = [rank for rank, path in enumerate(self._results) if not path.exists()]
        for rank in unfinished:
            with suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGUSR1)
        time.sleep(1)
        return "\n".join(f"rank {n}: {self._results[n].with_suffix('.stacks').read_text()}" for n in unfinished)


def on_ranks(size, function, *arguments, packages=None):
    with Job(size, function, *arguments, packages=packages) as job:
        return job.result()


def store_bytes():
    """On a rank: how much its job has written to the default group's key-value store."""
    return os.path.getsize(dist.distributed_c10d._get_default_store().underlying_store.path)


@cache
def _server(packages):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, packages), daemon=True)
    process.start()
    atexit.register(process.kill)
    return ours


def _serve(connection, packages):
    sys.path += [str(packages)] if packages else []
    torch.set_num_threads(1)
    for module in ("torch.distributed.fsdp", "torch.distributed.tensor.parallel", "torch._dynamo", "peft"):
        importlib.import_module(module)
    _warm_up()
    gc.freeze()  # or a rank's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(EOFError):
        while True:
            function, arguments, results, environment = pickle.loads(connection.recv_bytes())
            pids = []
            for rank in range(len(results)):
                pids.append(os.fork() or _rank(rank, function, arguments, results, environment))
            connection.send(pids)


def _warm_up():
    """Load once what each rank would load for itself."""
    import refit
    from tests.faults import OVERRIDES
    from tests.stages.weights.samples import GRAPHS, tiny

    tiny()
    for graph, extra in product(GRAPHS, ((), OVERRIDES)):  # the kernels for every width, and the usual configs
        source = {str(dtype): torch.zeros(8, 64, dtype=dtype) for dtype in INTEGERS.values()}
        target = {name: tensor + 1 for name, tensor in source.items()}
        with (
            tempfile.TemporaryDirectory() as folder,
            refit.publisher(f"uri={folder}", f"graph={graph}", *extra) as publisher,
            refit.subscriber(target, f"uri={folder}", *extra) as subscriber,
        ):
            for changed in (0, 1, 64):
                for tensor in source.values():
                    tensor[:, :changed] += 1
                publisher.publish(source)
                subscriber.sync()


def _rank(rank, function, arguments, results, environment):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.alarm(2 * DEADLINE_S)  # no rank outlives a test run that was killed
        stacks = os.open(results[rank].with_suffix(".stacks"), os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        os.environ.update(environment)
        store = dist.FileStore(str(results[0].with_name("store")), len(results))
        dist.init_process_group("gloo", None, timedelta(seconds=DEADLINE_S), len(results), rank, store)
        outcome = pickle.dumps((None, function(*arguments)))
        dist.barrier()  # a rank that left early would break the others' last collective
    except BaseException:
        outcome = pickle.dumps((traceback.format_exc(), None))
    try:
        results[rank].with_suffix(".part").write_bytes(outcome)
        results[rank].with_suffix(".part").rename(results[rank])
    finally:
        os._exit(0)
