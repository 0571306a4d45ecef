"""SGLang's plug-in entry point. It does nothing until `refit follow` calls, so it imports nothing heavy before.

The calls come in as an action of /weights_checker: of SGLang's admin routes, only that one takes a string to every
rank and brings one back without waiting for running requests.
"""

import json
import pkgutil
from collections.abc import Callable
from typing import Any

from refit.stages.engines.servers.protocol import ACTION
from refit.stages.engines.servers.releases import importing

_workers: dict[int, Any] = {}


def register() -> None:
    manager = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    with importing("SGLang"):  # SGLang logs the error, and starts without the plug-in
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        pkgutil.resolve_name(f"{manager}.check_weights")
        HookRegistry.register(f"{manager}.check_weights", _check_weights, HookType.AROUND)


def _check_weights(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if not request.action.startswith(ACTION):
        return original(manager, request)
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput

    try:
        if id(manager) not in _workers:
            _workers[id(manager)] = _worker(manager.tp_worker.model_runner)
        reply = _workers[id(manager)].answer(json.loads(request.action.removeprefix(ACTION)))
    except Exception as error:  # one that escaped would end the scheduler
        reply = {"error": {"kind": "ConfigError", "message": str(error)}}
    return CheckWeightsReqOutput(success=True, message=json.dumps(reply))


def _worker(runner: Any) -> Any:
    from refit.stages.engines.servers.rank import ServerRank
    from refit.stages.engines.servers.sglang_host import SglangHost

    with importing("SGLang"):
        host = SglangHost(runner)
    return ServerRank(host, host.device)
