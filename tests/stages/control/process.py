"""A control plane in a process of its own, which a test can kill, freeze and start again on the same port."""

import select
import signal
import subprocess
import sys
from pathlib import Path

from tests.servers import free_ports

_PROGRAM = """
import sys
from refit.stages.backends.control.server import Server
with Server(sys.argv[1], state=sys.argv[2]):
    print("Serving", flush=True)
    sys.stdin.read()  # ends with the test's process
"""


class ServerProcess:
    def __init__(self, folder: Path) -> None:
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        self.state = Path(folder, "control.sqlite")

    def start(self) -> None:
        command = [sys.executable, "-c", _PROGRAM, self.address, self.state]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if not (select.select([self.process.stdout], [], [], 120)[0] and self.process.stdout.readline()):
            self.kill()
            raise RuntimeError("The control plane did not start.")

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self) -> "ServerProcess":
        self.start()
        return self

    def __exit__(self, *_) -> None:
        self.kill()
