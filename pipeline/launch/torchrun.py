"""Ranks under torchrun."""

import subprocess

from refit.pipeline.launch.launcher import LOOPBACK
from refit.pipeline.launch.local import WORKER, LocalLauncher


class TorchrunLauncher(LocalLauncher):
    """Starts a torchrun job on this host for each replica, because one killed rank ends a whole job."""

    def _start(self, size: int, folder: str) -> list[subprocess.Popen]:
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={LOOPBACK}:0", f"--local-addr={LOOPBACK}"]
        job = ["--nnodes=1", f"--nproc-per-node={size}", "--max-restarts=0", "-m", WORKER, folder]
        return [self._python(["-m", "torch.distributed.run", *rendezvous, *job])]
