"""What the driver of a server and the plug-ins in its ranks must agree on, and the engine releases that are supported.

Another release is refused only if it lacks something that Refit uses. Differences are therefore found by looking at
the interface, never at the release's number.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from refit.pipeline import errors
from refit.pipeline.errors import ConfigError, RefitError

PROTOCOL = 2  # the version of the requests that the driver sends to the ranks
ACTION = "refit:"  # marks a request to SGLang's weight checker as ours


def describe(error: BaseException) -> dict[str, str]:
    """An error as a rank sends it."""
    kind = next((cls.__name__ for cls in type(error).__mro__ if getattr(errors, cls.__name__, None) is cls), None)
    return {"kind": kind or "RefitError", "message": str(error) if kind else f"{type(error).__name__}: {error}"}


class ServerStatus:
    """The answers of all of a server's ranks to one request, in every data-parallel replica.

    It claims nothing that is not true of them all. `ServerRank.answer` says what each field means.
    """

    def __init__(self, answers: Sequence[Mapping[str, Any]]) -> None:
        self.answers = answers

    def any(self, field: str) -> bool:
        return any(answer[field] for answer in self.answers)

    def all(self, field: str) -> bool:
        return all(answer[field] for answer in self.answers)

    def common(self, field: str) -> Any:
        """The value that every rank gave, or None if they differ."""
        first = self.answers[0][field]
        return first if all(answer[field] == first for answer in self.answers) else None

    def given(self, field: str) -> list[Any]:
        return [answer[field] for answer in self.answers if answer[field]]

    def raise_for(self, field: str) -> None:
        """Raise the first error that a rank reported in `field`, naming the replicas that had it."""
        if not (failures := self.given(field)):
            return
        replicas = _replicas(answer for answer in self.answers if answer[field] == failures[0])
        where = f"{'Replicas' if len(replicas) > 1 else 'Replica'} {', '.join(map(str, replicas))}: "
        kind = getattr(errors, failures[0]["kind"], RefitError)
        if not (isinstance(kind, type) and issubclass(kind, RefitError)):
            kind = RefitError
        raise kind((where if len(_replicas(self.answers)) > 1 else "") + failures[0]["message"])


def _replicas(answers: Iterable[Mapping[str, Any]]) -> list[int]:
    return sorted({answer.get("replica", 0) for answer in answers})


TESTED = {"vLLM": ("0.33.0", "0.36.0"), "SGLang": ("0.5.23", "1.0.1")}
MISMATCHES = (ImportError, AttributeError, TypeError, NotImplementedError)  # what a changed interface raises


def release(engine: str) -> str:
    """The release of the engine that this process runs in."""
    return str(getattr(sys.modules.get(engine.lower()), "__version__", "of an unknown release"))


def tested(engine: str) -> str:
    return f"{engine} {' and '.join(TESTED[engine])}"


def unsupported(engine: str, cause: Exception) -> ConfigError:
    return ConfigError(
        f"Refit cannot work with {engine} {release(engine)}: {cause}. It is tested with {tested(engine)}."
    )


@contextmanager
def importing(engine: str) -> Iterator[None]:
    """Turn the error from an interface that has changed into one that names the release."""
    try:
        yield
    except MISMATCHES as error:
        raise unsupported(engine, error) from error


def attention_hook_arguments(layer: Any, vllm_config: Any) -> tuple[Any, ...]:
    """In vLLM 0.33, an attention layer's `process_weights_after_loading` takes a dtype. In 0.35 it takes nothing."""
    takes_dtype = "act_dtype" in inspect.signature(layer.process_weights_after_loading).parameters
    return (vllm_config.model_config.dtype,) if takes_dtype else ()


def sglang_refusal(runner: Any) -> str | None:
    """Why SGLang itself would not let this model's weights be written. Only 1.0 has a public way to ask."""
    updater = runner.weight_updater
    if hasattr(updater, "load_rejection"):
        return updater.load_rejection("refit follow")
    from sglang.srt.model_executor.model_runner_components import weight_updater

    updater._assert_weight_cache_inactive("refit follow")
    return weight_updater._unsupported_derived_weight_cache_error(runner.model)
