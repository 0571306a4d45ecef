"""vLLM and SGLang servers: the code that drives one over HTTP, and the plug-ins that run inside its ranks.

Outside a server, `following` decides when to act, `updater` carries out one update, and `http` speaks each engine's
routes. Inside it, `vllm` and `sglang` hand requests to `rank`, whose subscriber writes into a `served` engine.
"""

from refit.stages.engines.servers.http import SglangServer, VllmServer

__all__ = ["SglangServer", "VllmServer"]
