"""vLLM and SGLang servers: the code that drives one over HTTP, and the plug-ins that run inside its ranks.

`fleet` follows a set of servers, `following` decides when to act on one, `updater` carries out one update, and `http`
speaks each engine's routes. In a server, `vllm` and `sglang` hand requests to `rank`, whose subscriber writes the
weights. `vllm_replica` runs a fleet of one inside vLLM's API server.
"""

from refit.stages.engines.servers.http import SglangServer, VllmServer
from refit.stages.engines.servers.updater import ServerUpdater

__all__ = ["ServerUpdater", "SglangServer", "VllmServer"]
