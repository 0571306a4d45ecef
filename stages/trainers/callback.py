"""A callback that publishes from any transformers or TRL Trainer."""

from collections.abc import Callable
from typing import Any

import refit
from refit.pipeline.errors import ConfigError

try:
    from transformers import TrainerCallback
except ImportError:
    raise ConfigError('RefitCallback needs transformers. In a clone of rl-refit: pip install ".[hf]"') from None


class RefitCallback(TrainerCallback):
    """Publishes when training begins, after every `every` optimizer steps, and when it ends. Add it on every rank.

    Args:
        overrides: as for `refit.publisher`, and likewise `graph`.
        version: names each version, as in "step-{step}". By default they are v1, v2, ...
        wait: hold training until the generators serve each version. Needs the control plane.
        on_published: called with each report, on the main process, before training goes on.
    """

    def __init__(
        self,
        *overrides: str,
        every: int = 1,
        version: str | None = None,
        wait: bool = False,
        on_published: Callable[[Any], object] | None = None,
        graph: Any = None,
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise ConfigError(f"every is {every!r}; it must be a whole number of steps, 1 or more.")
        self.overrides, self.graph = overrides, graph
        self.every, self.version, self.wait, self.on_published = every, version, wait, on_published
        if version is not None and self._name(0) == self._name(1):
            raise ConfigError(
                f'version is {version!r}, which names every step alike. Use {{step}}, as in "step-{{step}}".'
            )
        self._publisher: Any = None
        self._step: int | None = None  # the last one published

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.close()  # a run that raised never reached its end
        self._publisher = refit.publisher(*self.overrides, graph=self.graph)
        self._publish(model, state, self._name(state.global_step))

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step % self.every == 0:
            self._publish(model, state, self._name(state.global_step))

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        try:
            if args.load_best_model_at_end and state.best_model_checkpoint:  # an earlier step's weights are back
                self._publish(model, state, self._name("best"))
            elif state.global_step != self._step:
                self._publish(model, state, self._name(state.global_step))
        finally:
            self.close()

    def close(self) -> None:
        """Free the publisher. The end of training does this, but an exception in training does not."""
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()

    def _name(self, step: int | str) -> str | None:
        return None if self.version is None else self.version.replace("{step}", str(step))

    def _publish(self, model: Any, state: Any, version: str | None) -> None:
        report = self._publisher.publish(model, version=version)
        self._step = state.global_step
        if self.on_published and state.is_world_process_zero:
            self.on_published(report)
        if self.wait:
            self._publisher.wait(report.version)
