"""vLLM's plug-in entry point. Every vLLM process runs it, so the back end itself loads only when it is chosen."""

import logging

from refit.stages.engines.servers.releases import unsupported


def register() -> None:
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            "refit", "refit.stages.engines.servers.vllm_backend", "RefitBackend"
        )
    except (ImportError, AttributeError, TypeError) as error:  # raising would stop servers that do not use Refit
        logging.getLogger(__name__).warning("%s", unsupported("vLLM", error))
