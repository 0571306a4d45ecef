"""What the adapters for transformers and TRL share: their options, their publisher, and what they log."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import refit
from refit.pipeline.config.compose import Override
from refit.pipeline.errors import ConfigError, whole_number


def calling_object(attribute: str) -> Any:
    """The nearest object with this attribute whose method is calling us, or None.

    It is for frameworks that give their plug-ins no reference to themselves. Whoever needs the object raises on None.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and hasattr(owner := frame.f_locals.get("self"), attribute):
            return owner
    return None


def metrics_of(report: Any) -> dict[str, float]:
    """What is logged of a published version."""
    return {
        "refit/wire_bytes": report.wire_bytes,
        "refit/snapshot_bytes": report.snapshot_bytes,
        "refit/changed_bytes": report.changed_bytes,
        "refit/changed_share": report.changed_bytes / max(report.total_bytes, 1),
        "refit/seconds": report.seconds,
    }


class Adapter:
    """Opens a publisher at the first version, and does what the options ask for after each."""

    _group: Any = None  # the ranks that publish; by default all

    def __init__(
        self,
        *overrides: Override,
        wait: bool = False,
        quorum: int | None = None,
        on_published: Callable[[Any], object] | None = None,
        graph: Any = None,
    ) -> None:
        self.overrides, self.graph, self.on_published = overrides, graph, on_published
        self.quorum = None if quorum is None else whole_number("quorum", quorum)
        self.wait = wait or quorum is not None
        self._publisher: Any = None
        self._logged_trainer: Any = None
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)  # since the trainer's last log

    def close(self) -> None:
        """Free the publisher and its copy of the weights. The next version opens another."""
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()

    def _opened(self) -> Any:
        if self._publisher is None:
            self._publisher = refit.publisher(*self.overrides, graph=self.graph, group=self._group)
        return self._publisher

    def _log_into(self, trainer: Any) -> None:
        """Add the mean of each metric to a Trainer's training logs, which go to W&B, TensorBoard and the console.

        A callback's `on_log` would come too late for this, because the Trainer calls its loggers first.
        """
        if trainer is None:
            raise ConfigError(
                "Refit's trainer integration was not called by a transformers or TRL trainer, whose log takes its "
                "metrics. In a loop of your own, use refit.publisher."
            )
        if trainer is self._logged_trainer:
            return
        self._logged_trainer, log = trainer, trainer.log

        def with_metrics(logs: dict[str, float], *arguments: Any, **options: Any) -> Any:
            if "loss" in logs or "train_loss" in logs:
                logs = logs | {key: fmean(values) for key, values in self._metrics.items()}
                self._metrics.clear()
            return log(logs, *arguments, **options)

        trainer.log = with_metrics

    def _published(self, report: Any, is_main: bool, metrics: dict[str, float] | None = None) -> None:
        """Every rank that publishes calls this. `metrics` are logged in place of the report's."""
        if self.on_published and is_main:
            self.on_published(report)
        if self.wait:
            self._publisher.wait(report.version, self.quorum)
        if is_main:
            metrics = metrics or metrics_of(report)
            for generator in self._publisher.generators():
                for key, value in (("refit/lag", generator.lag), ("refit/pause_seconds", generator.pause_seconds)):
                    if value is not None:
                        metrics[key] = max(value, metrics.get(key, 0))
            for key, value in metrics.items():
                self._metrics[key].append(value)
