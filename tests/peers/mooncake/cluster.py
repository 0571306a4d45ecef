"""A real Mooncake master, and holders of memory, each in a process of its own."""

import importlib.util
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

from refit.stages.backends.stores.mooncake import MooncakeStore
from tests.servers import free_ports

LEASE_S = 2
_HOLDER = """
import sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
assert client.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[2]), 0, "tcp", "", sys.argv[1]) == 0
print("ready", flush=True)
sys.stdin.read()
"""


class Cluster:
    def __init__(self, lease_s=LEASE_S):
        self.port, self.admin_port = free_ports(2)
        program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
        command = [
            *(program, "--rpc_address=127.0.0.1", f"--rpc_port={self.port}", "--enable_metric_reporting=false"),
            *("--metrics_host=127.0.0.1", f"--metrics_port={self.admin_port}"),
            f"--default_kv_lease_ttl={int(lease_s * 1000)}",
        ]
        self.master = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._processes, self._stores = [self.master], []
        deadline = time.monotonic() + 60
        for port in (self.port, self.admin_port):
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert self.master.poll() is None and time.monotonic() < deadline, "the master did not start"
                time.sleep(0.02)

    def holder(self, size):
        command = [sys.executable, "-P", "-c", _HOLDER, f"127.0.0.1:{self.port}", str(size)]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self._processes.append(holder)
        assert b"ready\n" in iter(holder.stdout.readline, b"")
        return holder

    def uri(self):
        return f"mooncake://127.0.0.1:{self.port}/{uuid.uuid4().hex[:8]}"

    def store(self, uri=None, **options):
        self._stores.append(MooncakeStore(uri or self.uri(), **{"admin_port": self.admin_port, **options}))
        return self._stores[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for store in self._stores:
            store.close()
        for process in self._processes:
            process.kill()
            process.communicate()
