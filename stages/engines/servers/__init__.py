"""vLLM and SGLang servers: the code that drives one over HTTP, and the plug-ins that run inside its ranks.

`fleet` follows a set of servers, `following` decides when to act on one, `updater` carries out one update, and `http`
speaks each engine's routes. In a server, `vllm` and `sglang` hand requests to `rank`, whose subscriber writes the
weights. `vllm_replica` runs a fleet of one inside vLLM's API server.
"""

from typing import TYPE_CHECKING, Any

from refit.stages.engines.servers.http import SglangServer, VllmServer

if TYPE_CHECKING:
    from refit.stages.engines.servers.updater import ServerUpdater

__all__ = ["ServerUpdater", "SglangServer", "VllmServer"]


def __getattr__(name: str) -> Any:
    """Every process of an engine imports this package for its plug-in, and should not load Hydra for that."""
    if name != "ServerUpdater":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from refit.stages.engines.servers.updater import ServerUpdater

    return ServerUpdater
