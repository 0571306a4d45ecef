"""Ranks under torchrun."""

import subprocess

from refit.pipeline.launch.launcher import LOOPBACK
from refit.pipeline.launch.local import WORKER, LocalLauncher


class TorchrunLauncher(LocalLauncher):
    """Starts a torchrun job on this host for each replica, because one killed rank ends a whole job."""

    def _start(self, size: int, folder: str) -> list[subprocess.Popen]:
        # torchrun's two TCP stores listen on every interface, whatever address it is given, so it gets neither.
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/rendezvous"]
        job = [f"--local-addr={LOOPBACK}", "--nnodes=1", f"--nproc-per-node={size}", "--max-restarts=0"]
        arguments = ["-m", "torch.distributed.run", *rendezvous, *job, "-m", WORKER, folder]
        return [self._python(arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")]
