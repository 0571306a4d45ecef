"""vLLM's plug-in entry point. Every vLLM process runs it, so nothing heavy loads until a driver calls.

It gives each worker the RPC `refit`, whatever its weight-transfer back end, and tells Refit when the worker sleeps.
"""

import functools
import json
import logging
import weakref
from collections.abc import Callable
from typing import Any

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.protocol import MISMATCHES, describe, importing, unsupported

_SLEEP_TAGS = frozenset({"weights", "kv_cache"})
_workers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def register() -> None:
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory, WeightTransferTrainerFactory
        from vllm.v1.engine.core_client import AsyncMPClient
        from vllm.v1.worker.worker_base import WorkerBase

        if not hasattr(WorkerBase, "refit"):
            WeightTransferEngineFactory.register_engine("refit", f"{__package__}.vllm_backend", "RefitBackend")
            WeightTransferTrainerFactory.register_engine("refit", f"{__package__}.vllm_trainer", "RefitTrainerEngine")
            _around(WorkerBase, "__init__", _init)
            _around(AsyncMPClient, "collective_rpc_async", _ask_every_replica)
            WorkerBase.refit = _answer  # what --worker-extension-cls does, but that takes one class and may be in use
    except MISMATCHES as error:  # raising would stop servers that do not use Refit
        logging.getLogger(__name__).warning("%s", unsupported("vLLM", error))


def worker_with(vllm_config: Any) -> Any:
    """This process's worker for a configuration. vLLM does not give a back end the worker that owns it."""
    return next(worker for worker in _workers if worker.vllm_config is vllm_config)


def rank_of(worker: Any) -> Any:
    """Refit's side of a worker, made at the first call."""
    if worker.refit_rank is None:
        from refit.stages.engines.servers.rank import ServerRank
        from refit.stages.engines.servers.vllm_host import VllmHost

        with importing("vLLM"):
            _check_parallelism(worker.vllm_config.parallel_config)
            host = VllmHost(worker.get_model(), worker.vllm_config, worker)
        # The group is all of torch.distributed: one replica of a dense model, and every replica of a MoE, whose
        # experts are spread over them.
        worker.refit_rank = ServerRank(host, worker.device)
        if "weights" in worker.refit_sleeping:
            worker.refit_rank.sleep()
    return worker.refit_rank


def _check_parallelism(parallel: Any) -> None:
    if parallel.enable_eplb:
        raise ConfigError("Refit cannot follow a vLLM server with expert load balancing, which moves the experts.")
    if parallel.data_parallel_size > 1 and (parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb):
        raise ConfigError(
            "The data-parallel replicas of a MoE share its experts, so one server must pause them all. Refit cannot "
            "follow them behind external or hybrid load balancing."
        )


def _answer(worker: Any, request: str) -> dict[str, Any]:
    try:
        answer = rank_of(worker).answer(json.loads(request))
    except Exception as error:
        answer = {"error": describe(error)}
    replica = worker.vllm_config.parallel_config.data_parallel_index
    return answer | {"replica": replica, "sleeping": bool(worker.refit_sleeping)}


def _around(owner: type, name: str, hook: Callable[..., Any]) -> None:
    """Have `hook(original, self, ...)` called in place of a method, unless it already is."""
    original = getattr(owner, name)
    if getattr(original, "refit_hook", None) is not hook:

        @functools.wraps(original)
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            return hook(original, self, *arguments, **options)

        method.refit_hook = hook  # type: ignore[attr-defined]
        setattr(owner, name, method)


def _init(original: Callable[..., None], worker: Any, *arguments: Any, **options: Any) -> None:
    original(worker, *arguments, **options)
    worker.refit_rank, worker.refit_sleeping = None, frozenset()
    _workers.add(worker)
    for name, hook in (("sleep", _sleep), ("wake_up", _wake_up), ("shutdown", _shutdown)):
        if hasattr(type(worker), name):
            _around(type(worker), name, hook)  # type: ignore[arg-type]


def _sleep(original: Callable[..., Any], worker: Any, *arguments: Any, **options: Any) -> Any:
    worker.refit_sleeping = _SLEEP_TAGS
    if worker.refit_rank:
        worker.refit_rank.sleep()
    return original(worker, *arguments, **options)


def _wake_up(original: Callable[..., Any], worker: Any, tags: Any = None, *rest: Any, **options: Any) -> Any:
    result = original(worker, tags, *rest, **options)
    worker.refit_sleeping -= frozenset(tags or _SLEEP_TAGS)
    if worker.refit_rank and "weights" not in worker.refit_sleeping:
        worker.refit_rank.wake()
    return result


def _shutdown(original: Callable[..., Any], worker: Any, *arguments: Any, **options: Any) -> None:
    rank, worker.refit_rank = getattr(worker, "refit_rank", None), None
    try:
        if rank:
            rank.close()
    finally:
        original(worker, *arguments, **options)


async def _ask_every_replica(original: Callable[..., Any], client: Any, method: Any, *rest: Any, **options: Any) -> Any:
    """vLLM sends an RPC to every data-parallel replica, but gives back only the first one's answers."""
    if method != "refit":
        return await original(client, method, *rest, **options)
    given = {"timeout": None, "args": (), "kwargs": None}
    given |= dict(zip(given, rest, strict=False)) | options
    replicas = await client.call_utility_all_async("collective_rpc", method, *given.values())
    return [answer | {"every_replica": True} for answers in replicas for answer in answers]
