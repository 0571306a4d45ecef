"""Runs under vLLM's interpreter, in a folder with the checkpoints step0 to step2 and a history of the last two."""

from tests.peers.engines import vision  # noqa: F401  # isort: skip  # before transformers finds torchvision

import shutil
from pathlib import Path

import pytest
import vllm
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

import refit
from tests.peers.engines.offline_llm import OPTIONS
from tests.peers.engines.servers import PROMPT


class Tier(ExampleConnector):
    """Keeps KV in files, and can be emptied as the offloading connectors can. Those need a GPU."""

    def reset_cache(self):
        for each in Path(self._storage_path).iterdir():
            shutil.rmtree(each)
        return True


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


OFFLOADING = connector("OffloadingConnector", cpu_bytes_to_use=1 << 20)
NAMED = [  # a connector's settings, and what the refusal calls it
    (connector("SimpleCPUOffloadConnector"), None),
    (connector("OffloadingConnector", spec_name="TieringOffloadingSpec"), None),
    (connector("MultiConnector", connectors=[OFFLOADING]), None),
    (
        connector("OffloadingConnector", spec_name="TieringOffloadingSpec", secondary_tiers=[{"type": "fs"}]),
        "Offloading",
    ),
    (connector("OffloadingConnector", spec_name="FSOffloadingSpec"), "OffloadingConnector"),
    (connector("ExampleConnector"), "ExampleConnector"),
    (connector("MooncakeStoreConnector"), "MooncakeStoreConnector"),  # emptying it would wipe its whole master
    (connector("MultiConnector", connectors=[OFFLOADING, connector("NixlConnector")]), "NixlConnector"),
]


def logprobs(llm):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=1, logprobs=10, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    return {token: each.logprob for token, each in result.outputs[0].logprobs[0].items()}


def main():
    Path("kv").mkdir()
    tier = KVTransferConfig(**connector("Tier", shared_storage_path="kv"), kv_connector_module_path="__main__")
    llm = vllm.LLM("step1", kv_transfer_config=tier, **OPTIONS)
    cold = logprobs(llm)
    # The engine is in this process. It is only told of the settings that are refused, since most need a GPU.
    (config,) = llm.collective_rpc(lambda worker: worker.vllm_config)
    config.load_config.load_format = "ipc_cache"
    with pytest.raises(refit.ConfigError, match="--load-format ipc_cache"):
        refit.subscriber(llm, "uri=run")
    config.load_config.load_format = "auto"

    with refit.subscriber(llm, "uri=run") as subscriber:
        subscriber.sync("v2")
        assert logprobs(llm) != cold and any(Path("kv").iterdir())
        subscriber.sync("v1")
        assert logprobs(llm) == cold

        for settings, named in NAMED:
            config.kv_transfer_config = KVTransferConfig(**settings)
            if named is None:
                subscriber.sync("v1")
            else:
                with pytest.raises(refit.ConfigError, match=f"runs with the KV connector {named}"):
                    subscriber.sync("v2")
        assert subscriber.version == "v1"


if __name__ == "__main__":
    main()
