"""vLLM's plug-in entry point. Every vLLM process runs it, so the back end itself loads only when it is chosen."""


def register() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine("refit", "refit.stages.engines.vllm_backend", "RefitBackend")
