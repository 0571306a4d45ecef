"""vLLM's offline `LLM` as a target of `refit.subscriber`.

Its workers may be other processes, so the real subscribers live in them, and are driven as a server's are.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

from refit.pipeline.config.build import open_history
from refit.pipeline.config.compose import compose
from refit.pipeline.errors import ConfigError, MissingError, RefitError
from refit.pipeline.history.keys import name_and_number, version_name
from refit.pipeline.runtime.report import CheckReport
from refit.stages.engines.servers.http import Server
from refit.stages.engines.servers.updater import Installed, ServerUpdater


class OfflineLlm(Server):
    """An `LLM` runs only inside its `generate`, so there is nothing to pause. What is left is to flush its caches."""

    NAME = "vLLM"
    SETUP = "VLLM_PLUGINS must allow refit."
    WITHOUT_FLUSH = ""
    flush = True

    def __init__(self, llm: Any) -> None:
        self.url, self._llm, self._engine = "The LLM", llm, llm.llm_engine

    def _ask(self, request: str, timeout_s: float | None) -> list[dict[str, Any]]:
        try:
            return self._llm.collective_rpc("refit", args=(request,))
        except Exception as error:
            if "'refit'" not in str(error):
                raise
            raise ConfigError(f"vLLM has not loaded Refit's plug-in. {self.SETUP}") from error

    def pause(self) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise RefitError("The LLM could not empty its prefix cache. Nothing was written.")
        self._engine.reset_encoder_cache()

    def label(self, version: str) -> None:
        self._engine.set_weight_version(version)

    def resume(self) -> None:
        """Nothing was paused."""


@dataclass(frozen=True)
class LlmUpdate:
    """A version that the workers have staged. Staging another, or sleep, makes it stale."""

    version: str
    install: Callable[[], Installed]

    def discard(self) -> None:
        """The workers free it at the next stage."""


class LlmSubscriber(ExitStack):
    """Has a `Subscriber`'s methods, less `follow`. Call them between calls of `generate`, on the same thread.

    Every `sync` reads the live weights, so after a sleep it restores what was lost, with or without a new version.
    After `close`, the workers' subscribers stay open for the next one, and close with the LLM.
    """

    def __init__(self, llm: Any, overrides: Sequence[str]) -> None:
        super().__init__()
        self._updater = ServerUpdater(OfflineLlm(llm), overrides)
        self._updater.settle()  # fails here if the workers lack the plug-in
        self._session = self.enter_context(open_history(compose(overrides)))

    @property
    def version(self) -> str | None:
        held = self._updater.serving().version
        return held and name_and_number(held)[0]

    def sync(self, version: str | None = None) -> Installed | None:
        update = self.stage(version)
        return update.install() if update else None

    def stage(self, version: str | None = None) -> LlmUpdate | None:
        name = self._name(version)
        if name is None or (install := self._updater.stage(name)) is None:
            return None
        return LlmUpdate(name_and_number(name)[0] if version is None else name, install)

    def check(self, version: str | None = None) -> CheckReport:
        if (name := self._name(version)) is None:
            raise MissingError(f"check: nothing is published in {self._session.history.uri}. Check the uri.")
        return self._updater.check(name)

    def wait(self, timeout_s: float | None = None) -> bool:
        session, held = self._session, self._updater.serving().version
        looks = session.history.watch(session.announcer.wait, session.context.deadline_s(timeout_s))
        return any(heads.current and heads.current.unique_name != held for heads in looks)

    def follow(self, max_lag: int | None = None) -> NoReturn:
        raise ConfigError("An LLM cannot be called from a background thread. Call sync() between calls of generate().")

    def _name(self, version: str | None) -> str | None:
        self._session.check_open()
        if version is not None:
            return version_name(version, self._session.context.store.uri)
        current = self._session.history.heads().current
        return current.unique_name if current else None
