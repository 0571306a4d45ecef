"""A callback that publishes from any transformers or TRL Trainer."""

from typing import Any

from refit.pipeline.config.compose import Override
from refit.pipeline.errors import ConfigError, log, optional_module, whole_number
from refit.stages.backends.weights.sources import use_tokenizer
from refit.stages.trainers.adapter import Adapter, calling_object

TrainerCallback: Any = optional_module("transformers", "RefitCallback", "hf").TrainerCallback


class RefitCallback(Adapter, TrainerCallback):
    """Publishes when training begins, after every `every` optimizer steps, and when it ends. Add it on every rank.

    Args:
        overrides: as for `refit.publisher`, and likewise `graph`.
        version: names each version, as in "step-{step}". By default they are v1, v2, ...
        wait: hold training until the generators serve each version. Needs the control plane.
        quorum: wait for this many generators, instead of all.
        on_published: called with each report, on the main process, before training goes on.
    """

    def __init__(self, *overrides: Override, every: int = 1, version: str | None = None, **options: Any) -> None:
        super().__init__(*overrides, **options)
        self.every, self.version = whole_number("every", every), version
        if version is not None and self._name(0) == self._name(1):
            raise ConfigError(
                f'version is {version!r}, which names every step alike. Use {{step}}, as in "step-{{step}}".'
            )
        self._step: int | None = None  # the last one published

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **given: Any) -> None:
        self.close()  # a run that raised never reached its end
        use_tokenizer(model, given.get("processing_class"))
        trainer = calling_object("callback_handler")
        self._log_into(trainer)
        if state.is_world_process_zero and not hasattr(trainer, "_refit"):
            self._warn_if_off_policy(args)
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

    def _warn_if_off_policy(self, args: Any) -> None:
        in_step = self.every == 1 and (self.wait or self.on_published)
        if getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "server" and not in_step:
            log.warning(
                "TRL samples from its vLLM server right after a step, and this RefitCallback does not wait for any "
                "generator. If that server gets its weights from `refit follow`, training is off-policy. Use "
                "refit.stages.trainers.trl.with_refit, or give the callback wait=True and every=1."
            )

    def _name(self, step: int | str) -> str | None:
        return None if self.version is None else self.version.replace("{step}", str(step))

    def _publish(self, model: Any, state: Any, version: str | None) -> None:
        report = self._opened().publish(model, version=version, metadata={"step": state.global_step})
        self._step = state.global_step
        self._published(report, state.is_world_process_zero)
