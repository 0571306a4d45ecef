"""What lies between processes: gRPC to the real servers' handlers, and the key-value store of a job's ranks."""

import asyncio
from collections import Counter, deque
from types import SimpleNamespace

import grpc
from google.protobuf.message_factory import GetMessageClass
from prometheus_client import CollectorRegistry

from refit.stages.backends.control.connection import Code
from refit.stages.backends.control.server.listener import Refusal
from tests.simulation.scheduler import scheduler

listening = {}  # address -> the loop and the handlers of the server there


class Loop(asyncio.BaseEventLoop):
    """The event loop of the current process, on the scheduler's clock."""

    def __init__(self):
        super().__init__()
        self.process, self._selector, self._sleepers = scheduler.current.process, self, []
        scheduler.spawn(self.run_forever)

    def time(self):
        return scheduler.now

    def select(self, timeout):
        scheduler.check_alive()
        scheduler.until(lambda: self._ready, timeout, self._sleepers)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        scheduler.wake(self._sleepers)

    def call_exception_handler(self, context):
        if not self.process.dead:
            scheduler.fail(context.get("exception") or AssertionError(context["message"]))

    def __del__(self):
        """It has no descriptors to close."""


def event_loop():
    process = scheduler.current.process
    if not hasattr(process, "loop"):
        process.loop = Loop()
    return process.loop


class Listener:
    def __init__(self, address, *protection, **more):
        self._address, self.registry = address, CollectorRegistry()

    def start(self, services, max_message_bytes):
        methods = {
            f"/{service.name}/{method.name}": (GetMessageClass(method.input_type), find(method))
            for service, find in services.items()
            for method in service.descriptor.methods
        }
        listening[self._address] = event_loop(), methods
        return self._address

    def close(self):
        del listening[self._address]


class RpcError(grpc.RpcError):
    def __init__(self, code, details=""):
        self.code, self.details = lambda: code, lambda: details


class Channel:
    def __init__(self, connection):
        self._address = str(connection.address)

    def unary_stream(self, path, _, parse):
        return lambda request, timeout, metadata: Call(self._address, path, request, parse, timeout)

    def unary_unary(self, path, _, parse):
        return lambda request, timeout, metadata: next(Call(self._address, path, request, parse, timeout))

    def close(self):
        pass


class Call:
    """An iterator over the replies to one request. It is also the context that the handler gets."""

    def __init__(self, address, path, request, parse, timeout):
        scheduler.check_alive()
        self._parse, self._timeout, self._replies, self._waiters, self._task = parse, timeout, deque(), [], None
        self._loop, methods = listening[address]
        kind, self._answer = methods[path]
        if not self._loop.process.dead:
            self._loop.call_soon_threadsafe(self._begin, kind.FromString(request))

    def _begin(self, request):
        self._task = self._loop.create_task(self._serve(request))

    async def _serve(self, request):
        try:
            await self.write(await self._answer(request, self))
        except Refusal as refusal:
            self._put(RpcError(refusal.code, refusal.details))

    async def write(self, reply):
        self._put(reply.SerializeToString())

    def _put(self, reply):
        if not self._loop.process.dead:
            self._replies.append(reply)
            scheduler.wake(self._waiters)

    def cancel(self):
        self._replies.append(RpcError(Code.CANCELLED))
        scheduler.wake(self._waiters)
        self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def __iter__(self):
        return self

    def __next__(self):
        server = self._loop.process
        scheduler.until(lambda: self._replies or server.dead, self._timeout, self._waiters, server.mourners)
        if not self._replies:
            raise RpcError(Code.UNAVAILABLE if server.dead else Code.DEADLINE_EXCEEDED)
        if isinstance(reply := self._replies.popleft(), RpcError):
            raise reply
        return self._parse(reply)


class RankStore:
    """As `torch.distributed.PrefixStore` on a `TCPStore`, which goes with the process of rank 0."""

    def __init__(self, prefix, under=None, host=None):
        self._prefix = f"{under._prefix if under else ''}{prefix}/"
        self._values, self._host = (under._values, under._host) if under else ({}, host)
        self._waiters = self._values.setdefault(self._prefix, [])

    def until(self, ready, timeout_s):
        return scheduler.until(ready, timeout_s, self._waiters, self._host.mourners)

    def _reach(self):
        scheduler.check_alive()
        if self._host.dead:
            raise RuntimeError("Connection reset by peer")
        return self._values

    def set(self, key, value):
        self._reach()[self._prefix + key] = value
        scheduler.wake(self._waiters)

    def get(self, key):
        return self._reach()[self._prefix + key]

    def check(self, keys):
        values = self._reach()
        return all(self._prefix + key in values for key in keys)

    def add(self, key, amount):
        self.set(key, total := self._reach().get(self._prefix + key, 0) + amount)
        return total

    def compare_set(self, key, expected, value):
        if self._prefix + key not in self._reach():
            self.set(key, value)
        return self.get(key)

    def delete_key(self, key):
        self._reach().pop(self._prefix + key, None)


def await_ranks(group, ready, timeout_s):
    """In place of `Group._await`, whose polling would take most of the simulation's time."""
    return group.store.until(ready, timeout_s)


class Gloo:
    """Sends tensors between ranks through their store."""

    def __init__(self, store, rank, size, timeout):
        self._store, self._rank, self._counts = store, rank, Counter()

    def _next_key(self, *ends):
        self._counts[ends] += 1
        return f"{ends}/{self._counts[ends]}"

    def send(self, tensors, to, tag):
        self._store.set(self._next_key(self._rank, to), tensors[0])
        return SimpleNamespace(wait=lambda timeout: None)

    def recv(self, tensors, sender, tag):
        store, key = self._store, self._next_key(sender, self._rank)

        def wait(timeout):
            if not store.until(lambda: store.check([key]), timeout.total_seconds()):
                raise RuntimeError("Timed out")
            tensors[0].copy_(store.get(key))

        return SimpleNamespace(wait=wait)
