"""SGLang's plug-in entry point. It does nothing until a driver calls, so it imports nothing heavy before.

The calls come in as an action of /weights_checker: of SGLang's admin routes, only that one takes a string to every
rank and brings one back without waiting for running requests.
"""

import json
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.protocol import ACTION, WAKING, failed, importing, waits_for_refit

_IN_RANKS = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_IN_FRONT = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
_UNFLUSHED = (  # options with a cache that /flush_cache leaves, and that other servers may share
    *("enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker", "radix_cache_backend"),
    *("enable_mm_global_cache", "enable_prefix_mm_cache", "language_only"),
)
_ranks: dict[int, Any] = {}  # by the id of the manager
_built: dict[Any, dict[str, Any]] = {}  # by module: its parameters before any loading, with no memory


def register() -> None:
    hooks: dict[str, Callable[..., Any]] = {
        "sglang.srt.managers.tokenizer_manager.TokenizerManager.init_weight_update": _start,
        f"{_IN_FRONT}.check_weights": _pass_on,
        f"{_IN_FRONT}.resume_memory_occupation": _wake,
        f"{_IN_RANKS}.check_weights": _answer,
        f"{_IN_RANKS}.release_memory_occupation": _release_memory,
        "sglang.srt.model_loader.loader._initialize_model": _note_parameters,
    }
    with importing("SGLang"):  # SGLang logs the error, and starts without the plug-in
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        for target in hooks:
            pkgutil.resolve_name(target)
        for target, hook in hooks.items():
            HookRegistry.register(target, hook, HookType.AROUND)


def _note_parameters(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Post-processing may give a parameter another shape, and SGLang keeps no record of the one that it loads."""
    model = original(*arguments, **options)
    for module in model.modules():
        for name, parameter in module._parameters.items() if hasattr(module, "quant_method") else ():
            with suppress(Exception):  # None, or a kind of tensor that has no such form; the server must still start
                stand_in = parameter.data.to("meta")
                stand_in.__class__, stand_in.__dict__ = type(parameter), vars(parameter).copy()
                _built.setdefault(module, {})[name] = stand_in
    return model


def _start(original: Callable[..., None], front: Any) -> None:
    """The front process holds every request for as long as it counts as paused."""
    original(front)
    if waits_for_refit(front.server_args.load_format, front.server_args.model_path):
        front.is_pause = True


def _pass_on(original: Callable[..., Any], front: Any, request: Any, *rest: Any, **options: Any) -> Any:
    """Only the front process knows of every kind of pause, so it tells the ranks, who put it in their answers."""
    if request.action.startswith(ACTION):
        front.called_by_refit = True
        request.action = ACTION + json.dumps(json.loads(request.action[len(ACTION) :]) | {"paused": front.is_pause})
    return original(front, request, *rest, **options)


async def _wake(original: Callable[..., Any], front: Any, *rest: Any, **options: Any) -> Any:
    """SGLang serves as soon as its memory is back. A followed server is paused until its weights are verified."""
    if getattr(front, "called_by_refit", False) and not front.is_pause:
        from sglang.srt.managers.io_struct import CheckWeightsReqInput, PauseGenerationReqInput

        _, answers, *_ = await front.check_weights(CheckWeightsReqInput(action=ACTION + WAKING))
        if not all(json.loads(answer)["in_service"] for answer in answers.split(" | ")):
            await front.pause_generation(PauseGenerationReqInput(mode="retract"))
    return await original(front, *rest, **options)


def _answer(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if not request.action.startswith(ACTION):
        return original(manager, request)
    try:
        with importing("SGLang"):
            from sglang.srt.runtime_context import get_parallel

            if get_parallel().pp_size > 1:
                _answer_after_passing_on(manager, request)
                return None
    except ConfigError as error:
        return _output([failed(error)])
    return _carry_out(manager, request)


def _answer_after_passing_on(manager: Any, request: Any) -> None:
    """A stage of a pipeline passes a request on only after handling it, so it could never meet the later stages there.

    It therefore answers at the end of this turn of its loop, where SGLang itself waits for them.
    """
    scheduler = manager.scheduler
    end_turn, send = scheduler._pp_answer_verdict_requests, scheduler.send_control_output

    def answer() -> None:
        scheduler._pp_answer_verdict_requests = end_turn
        end_turn()
        send(_carry_out(manager, request), request)

    scheduler._pp_answer_verdict_requests = answer


def _carry_out(manager: Any, request: Any) -> Any:
    from sglang.srt.runtime_context import get_parallel, get_serving

    try:
        asked, rank = json.loads(request.action.removeprefix(ACTION)), _rank_of(manager)
        with importing("SGLang"):  # the label is the rank's: with several tokenizer workers, /model_info's may be old
            released, replica = manager.offload_tags, get_parallel().dp_rank or 0
            facts = {"label": get_serving().weight_version, "unflushed_cache": _unflushed_cache(manager)}
        rank.sleep() if "weights" in released else rank.wake()
        reply = rank.answer(asked, replica=replica, paused=asked["paused"], sleeping=bool(released), **facts)
        # Only the first stage is heard, and the others hold other tensors, whose paths belong in the report too.
        return _output(rank.gather(reply) if asked["command"] == "install" and get_parallel().pp_size > 1 else [reply])
    except Exception as error:  # one that escaped would end the scheduler
        return _output([failed(error)])


def _unflushed_cache(manager: Any) -> str | None:
    arguments = manager.tp_worker.model_runner.server_args
    if manager.scheduler.enable_hicache_storage:  # which can also be attached while it serves
        return "a storage tier (--hicache-storage-backend)"
    if arguments.disaggregation_mode != "null":  # prefill and decode servers install at different times
        return f"--disaggregation-mode {arguments.disaggregation_mode}"
    return next((f"--{name.replace('_', '-')}" for name in _UNFLUSHED if getattr(arguments, name, None)), None)


def _output(replies: list[dict[str, Any]]) -> Any:
    """Joined with a bar, as SGLang joins the replicas' messages."""
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput

    message = " | ".join(json.dumps(reply).replace("|", r"\u007c") for reply in replies)
    return CheckWeightsReqOutput(success=True, message=message)


def _release_memory(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if id(manager) in _ranks and (not request.tags or "weights" in request.tags):
        _ranks[id(manager)].sleep()
    return original(manager, request)


def _rank_of(manager: Any) -> Any:
    if id(manager) not in _ranks:
        from refit.stages.engines.servers.rank import ServerRank
        from refit.stages.engines.servers.sglang_host import SglangHost

        with importing("SGLang"):
            runner = manager.tp_worker.model_runner
            arguments = runner.server_args
            if arguments.enable_eplb or arguments.elastic_ep_backend:
                raise ConfigError(
                    "Refit cannot follow an SGLang server that moves its experts, with expert load balancing "
                    "(--enable-eplb) or elastic expert parallelism (--elastic-ep-backend)."
                )
            drafts = manager.draft_worker.weight_update_runners() if manager.draft_worker else ()
            host = SglangHost(runner, _built, [draft for _, draft in drafts])
        _ranks[id(manager)] = ServerRank(host, host.device, dummy=arguments.load_format == "dummy")
        if waits_for_refit(arguments.load_format, arguments.model_path):
            _ranks[id(manager)].hold()
    return _ranks[id(manager)]
