"""SGLang's plug-in entry point. It does nothing until `refit follow` calls, so it imports nothing heavy before.

The calls come in as an action of /weights_checker: of SGLang's admin routes, only that one takes a string to every
rank and brings one back without waiting for running requests.
"""

import json
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.protocol import ACTION
from refit.stages.engines.servers.releases import unsupported

_workers: dict[int, Any] = {}


def register() -> None:
    import sglang

    manager = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        pkgutil.resolve_name(f"{manager}.check_weights")
        HookRegistry.register(f"{manager}.check_weights", _check_weights, HookType.AROUND)
    except (ImportError, AttributeError) as error:  # SGLang logs it, and starts without the plug-in
        raise unsupported("SGLang", sglang.__version__, error) from error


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
    import sglang

    from refit.stages.engines.servers.rank import ServerRank

    try:
        host = SglangHost(runner)
    except (ImportError, AttributeError) as error:
        raise unsupported("SGLang", sglang.__version__, error) from error
    return ServerRank(host, host.device)


class SglangHost:
    def __init__(self, runner: Any) -> None:
        import torch
        from sglang.srt.model_executor.model_runner_components import weight_updater
        from sglang.srt.model_loader import loader
        from sglang.srt.model_loader.utils import set_default_torch_dtype
        from sglang.srt.runtime_context import get_parallel

        from refit.stages.weights.locations import already_here

        parallel, config, args = get_parallel(), runner.model_config, runner.server_args
        if parallel.dp_size > 1 or parallel.pp_size > 1 or args.enable_eplb or args.enable_lora:
            raise ConfigError(
                "Refit cannot follow an SGLang server with data or pipeline parallelism, expert load balancing or "
                "LoRA adapters. Run one plain server, and one `refit follow`, for each replica."
            )
        runner.weight_updater._assert_weight_cache_inactive("refit follow")
        if refusal := weight_updater._unsupported_derived_weight_cache_error(runner.model):
            raise ConfigError(refusal)
        self.model = runner.model
        self.device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        self.checkpoint = already_here(config.model_path, config.revision)
        self.transforms = f"it is quantised ({config.quantization})" if config.quantization else None
        self._begin, self._end = runner.weight_updater.begin_weight_update, runner.weight_updater.end_weight_update
        self._load = loader.DefaultModelLoader.load_weights_only
        self._post_load, self._methods = loader.post_load_weights, list(loader._modules_with_quant_method(self.model))
        self._dtype = lambda: set_default_torch_dtype(config.dtype)

    def reload(self, weights: Iterator[tuple[str, Any]]) -> None:
        with self._dtype():
            self._begin()
            try:
                self._load(self.model, weights, self.device)
            finally:
                self._end(run_post_load=False)

    def rederive(self) -> None:
        """What SGLang does after weights have been written over RDMA, less its walk over the model."""
        with self._dtype():
            self._post_load(self.model)
            for module, method in self._methods:
                method.process_weights_after_loading(module)
