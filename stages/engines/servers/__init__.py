"""vLLM and SGLang servers: the code that drives one over HTTP, and the plug-ins that run inside its ranks."""

from refit.stages.engines.servers.http import SglangServer, VllmServer

__all__ = ["SglangServer", "VllmServer"]
