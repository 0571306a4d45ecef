"""Network namespaces of the tests' own: hosts that reach nothing but each other."""

import ctypes
import os
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

_CLONE_NEWNET, _CLONE_NEWNS = 0x40000000, 0x20000


def _system(call: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), call)(*arguments):
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@contextmanager
def namespace() -> Iterator[str]:
    """The name of a new host that has only loopback."""
    name = f"refit-{uuid.uuid4().hex[:8]}"
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


@contextmanager
def inside(name: str) -> Iterator[None]:
    """Move this thread, and so the threads and processes that it starts, to that host."""
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name}") as away:
        _system("setns", away.fileno(), _CLONE_NEWNET)
        try:
            yield
        finally:
            _system("setns", home.fileno(), _CLONE_NEWNET)


def settle_on(name: str) -> None:
    """Move a new process there for good, as `ip netns exec` does: with a /sys of its own, where UCX finds devices."""
    with open(f"/run/netns/{name}") as away:
        _system("setns", away.fileno(), _CLONE_NEWNET)
    _system("unshare", _CLONE_NEWNS)
    subprocess.run(["mount", "--make-rslave", "/"], check=True, timeout=30)
    subprocess.run(["mount", "-t", "sysfs", name, "/sys"], check=True, timeout=30)


def join(first: str, second: str, device: str, addresses: tuple[str, str]) -> None:
    """A cable between two hosts, named `device` on both."""
    ip("link", "add", device, "netns", first, "type", "veth", "peer", "name", device, "netns", second)
    for host, address in zip((first, second), addresses, strict=True):
        ip("-n", host, "address", "add", f"{address}/24", "dev", device)
        ip("-n", host, "link", "set", device, "up")
    # The kernel marks a link as running up to a second later, and until then UCX finds the device unusable.
    deadline = time.monotonic() + 30
    for host in (first, second):
        while b"state UP" not in subprocess.check_output(["ip", "-n", host, "link", "show", device], timeout=30):
            assert time.monotonic() < deadline, f"{device} never came up"
            time.sleep(0.02)
