"""The releases of the engines that the tests run. Another is refused only if it lacks something that we use."""

from refit.pipeline.errors import ConfigError

TESTED = {"vLLM": "0.33.0", "SGLang": "0.5.23"}


def unsupported(engine: str, found: str, cause: Exception) -> ConfigError:
    return ConfigError(
        f"Refit cannot work with {engine} {found}: {cause}. It is tested with {engine} {TESTED[engine]}."
    )
