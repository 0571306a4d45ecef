"""The releases of the engines that the tests run, and all that differs between them.

Another release is refused only if it lacks something that Refit uses. Differences are therefore found by looking at
the interface, never at the release's number.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refit.pipeline.errors import ConfigError

TESTED = {"vLLM": ("0.33.0", "0.35.0"), "SGLang": ("0.5.23", "1.0.1")}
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
