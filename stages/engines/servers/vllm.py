"""vLLM's plug-in entry point. Every vLLM process runs it, so nothing heavy loads until a driver calls.

It gives each worker the RPC `refit`, and the server `--load-format refit`. The four methods that it wraps at start-up
pass every other call on unchanged. Sleep, wake-up and shutdown are hooked only once Refit has been called.
"""

import functools
import json
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.protocol import WAKING, failed, importing, waits_for_refit

_CONNECTORS_WITHOUT_CACHE = ("HiSparseConnector", "ExampleHiddenStatesConnector")
# Another server may still write old KV to these after a reset. Mooncake's reset would also delete a history there.
_SHARED_CONNECTORS = ("MooncakeStoreConnector", "UMBPStoreConnector", "LMCacheMPConnector", "FlexKVConnectorV1")
workers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those that have our weight-transfer back end


def register() -> None:
    try:
        with importing("vLLM"):
            from vllm.distributed.weight_transfer import WeightTransferEngineFactory, WeightTransferTrainerFactory
            from vllm.engine.arg_utils import EngineArgs
            from vllm.v1.engine.core import EngineCore
            from vllm.v1.engine.core_client import AsyncMPClient
            from vllm.v1.worker.worker_base import WorkerBase

            if hasattr(WorkerBase, "refit"):
                return
            WeightTransferEngineFactory.register_engine("refit", f"{__package__}.vllm_trainer", "RefitBackend")
            WeightTransferTrainerFactory.register_engine("refit", f"{__package__}.vllm_trainer", "RefitTrainerEngine")
            _around(WorkerBase, "__init__", _init)
            _around(EngineCore, "collective_rpc", _ask_workers)
            _around(AsyncMPClient, "collective_rpc_async", _ask_every_replica)
            EngineArgs.from_cli_args = classmethod(functools.partial(_from_cli_args, EngineArgs.from_cli_args.__func__))
            WorkerBase.refit = _answer  # what --worker-extension-cls does, but that takes one class and may be in use
    except ConfigError as error:  # raising would stop servers that do not use Refit
        logging.getLogger(__name__).warning("%s", error)


def rank_of(worker: Any) -> Any:
    """Refit's side of a worker, made at the first call."""
    if "refit_rank" not in vars(worker):
        from refit.stages.engines.servers.rank import ServerRank
        from refit.stages.engines.servers.vllm_host import VllmHost

        with importing("vLLM"):
            config = worker.vllm_config
            _check_parallelism(config.parallel_config)
            if config.load_config.load_format == "ipc_cache":
                raise ConfigError(
                    "Refit cannot follow a vLLM server with --load-format ipc_cache. Its weights are a daemon's "
                    "memory, which other engines use too."
                )
            host = VllmHost(worker, worker.get_model(), config.model_config)
            # The group is all of torch.distributed: one replica of a dense model, and every replica of a MoE, whose
            # experts are spread over them.
            worker.refit_rank = ServerRank(host, worker.device, dummy=config.load_config.load_format == "dummy")
            for name, hook in (("sleep", _sleep), ("wake_up", _wake_up), ("shutdown", _shutdown)):
                _around(worker, name, functools.partial(hook, worker.refit_rank))
    return worker.refit_rank


def _check_parallelism(parallel: Any) -> None:
    if parallel.enable_eplb:
        raise ConfigError("Refit cannot follow a vLLM server with expert load balancing, which moves the experts.")
    if parallel.data_parallel_size > 1 and (parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb):
        raise ConfigError(
            "The data-parallel replicas of a MoE share its experts, so one server must pause them all. Refit cannot "
            "follow them behind external or hybrid load balancing."
        )


def _unflushed_cache(config: Any) -> str | None:
    """A source of KV or of image embeddings that a pause with clear_cache would not empty, or must not."""
    encoder = getattr(config.ec_transfer_config, "ec_connector", None)
    if encoder not in (None, "ECCPUConnector"):
        return f"the encoder cache connector {encoder}"
    name = _unflushed_connector(config.kv_transfer_config)
    return name and f"the KV connector {name}"


def _unflushed_connector(transfer: Any) -> str | None:
    """vLLM counts a connector that cannot be reset as reset. Those between prefill and decode servers are such."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

    if transfer is None or transfer.kv_connector in (None, *_CONNECTORS_WITHOUT_CACHE):
        return None
    name, settings = transfer.kv_connector, transfer.kv_connector_extra_config
    if name == "MultiConnector":
        parts = (_unflushed_connector(type(transfer)(**each)) for each in settings["connectors"])
        return next(filter(None, parts), None)
    in_host_memory = settings.get("spec_name") in (None, "CPUOffloadingSpec", "TieringOffloadingSpec")
    if name in _SHARED_CONNECTORS or settings.get("secondary_tiers") or not in_host_memory:
        return name
    can_reset = KVConnectorFactory.get_connector_class(transfer).reset_cache is not KVConnectorBase_V1.reset_cache
    return None if can_reset else name


def _around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Have `hook(original, ...)` called in place of a method, of a class or of one object."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    setattr(owner, name, method)


# In a worker.


def _answer(worker: Any, request: str, released: Sequence[str] = (), **from_core: Any) -> dict[str, Any]:
    """`released` names the kinds of memory that the engine has given up. `from_core` goes into the answer."""
    replica = worker.vllm_config.parallel_config.data_parallel_index
    try:
        rank = rank_of(worker)
        if "weights" in released:  # perhaps since before it was hooked
            rank.sleep()
        with importing("vLLM"):
            facts = {"unflushed_cache": _unflushed_cache(worker.vllm_config), **from_core}
        return rank.answer(json.loads(request), replica=replica, sleeping=bool(released), **facts)
    except Exception as error:
        return failed(error, replica)


def _init(original: Callable[..., None], worker: Any, *arguments: Any, **options: Any) -> None:
    original(worker, *arguments, **options)
    if getattr(worker.vllm_config.weight_transfer_config, "backend", None) == "refit":
        workers.add(worker)


def _sleep(rank: Any, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    rank.sleep()
    return original(*arguments, **options)


def _wake_up(rank: Any, original: Callable[..., Any], tags: Any = None, *rest: Any, **options: Any) -> Any:
    result = original(tags, *rest, **options)
    if not tags or "weights" in tags:
        rank.wake()
    return result


def _shutdown(rank: Any, original: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    try:
        rank.close()
    finally:
        original(*arguments, **options)


# In the engine's core, which holds the scheduler.


def _ask_workers(original: Callable[..., Any], core: Any, method: Any, *rest: Any, **options: Any) -> Any:
    if method != "refit":
        return original(core, method, *rest, **options)
    if "wake_up" not in vars(core):
        _around(core, "wake_up", functools.partial(_wake_engine, core))
    released = sorted(core.model_executor.sleeping_tags)
    facts = {"released": released, "paused": core.is_scheduler_paused(), "label": core.get_weight_version()}
    return original(core, method, **_rpc_arguments(rest, options) | {"kwargs": facts})


def _wake_engine(core: Any, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """vLLM resumes as soon as its memory is back. A followed server stays paused until its weights are verified."""
    if all(answer["in_service"] for answer in core.collective_rpc("refit", args=(WAKING,))):
        return original(*arguments, **options)
    core.resume_scheduler = lambda: None  # hides the class's method during this one call
    try:
        return original(*arguments, **options)
    finally:
        del core.resume_scheduler


def _rpc_arguments(positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    defaults = {"timeout": None, "args": (), "kwargs": None}
    return defaults | dict(zip(defaults, positional, strict=False)) | named


# In the API server.


def _from_cli_args(original: Callable[..., Any], cls: type, args: Any) -> Any:
    """The config and the tokenizer are read before any model loader is made, so a loader would come too late."""
    if getattr(args, "load_format", None) == "refit":
        from refit.stages.engines.servers.vllm_replica import start_from_history

        start_from_history(args)
    elif waits_for_refit(getattr(args, "load_format", None), getattr(args, "model", None)):
        args.middleware = [*getattr(args, "middleware", ()), f"{__package__}.vllm_replica.StartPaused"]
    return original(cls, args)


async def _ask_every_replica(original: Callable[..., Any], client: Any, method: Any, *rest: Any, **options: Any) -> Any:
    """vLLM sends an RPC to every data-parallel replica, but gives back only the first one's answers."""
    if method != "refit":
        return await original(client, method, *rest, **options)
    replicas = await client.call_utility_all_async("collective_rpc", method, *_rpc_arguments(rest, options).values())
    return [answer | {"every_replica": True} for answers in replicas for answer in answers]
