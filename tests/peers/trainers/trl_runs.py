"""Short runs of TRL's real trainers. This runs in vLLM's environment, as TRL needs, and notes what vLLM held.

python -m tests.peers.trainers.trl_runs CHECKPOINT URL CASE...
"""

from tests.peers.engines import vision  # noqa: F401  # isort: skip  # before transformers finds torchvision

import importlib
import json
import logging
import sys
import traceback
import urllib.request
from pathlib import Path
from unittest import mock

import torch
import transformers
import trl
import vllm
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import save_file

from refit.stages.engines.servers import VllmServer
from refit.stages.engines.servers.updater import ServerUpdater
from refit.stages.trainers.trl import RefitWeightTransfer, with_refit
from tests.stages.trainers.guides import blocks
from tests.stages.trainers.models import as_served

STEPS = 3
SETTINGS = {"max_steps": STEPS, "learning_rate": 1e-3, "use_cpu": True, "bf16": False, "report_to": []}
SETTINGS |= {"save_strategy": "no", "disable_tqdm": True, "per_device_train_batch_size": 4, "num_generations": 4}
SETTINGS |= {"max_completion_length": 6, "logging_steps": 1, "gradient_checkpointing": False}
PROMPTS = ["a b", "c d", "e f", "g h"]


def late_letters(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def lora():
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")


class Run:
    """One case, whose files go in a folder of its name."""

    def __init__(self, name, checkpoint, url):
        self.folder, self.checkpoint, self.url = Path(name).absolute(), checkpoint, url
        self.uri, self.moments, self.warnings = f"uri={name}/history", [], []
        self.trainer = None

    def note_server(self, *_):
        """Save the trainer's weights now, and the server's own checksums."""
        folder = self.folder / f"moment{len(self.moments)}"
        folder.mkdir(parents=True)
        weights = as_served(self.trainer.model)
        save_file({name: weights[name] for name in weights if name != "lm_head.weight"}, folder / "model.safetensors")
        body = json.dumps({"action": "checksum"}).encode()
        request = urllib.request.Request(f"{self.url}/weight_checker", body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            checksums = json.load(response)["checksums"]
        counted = getattr(self.trainer, "model_version", None)
        self.moments.append({"weights": str(folder), "checksums": checksums, "counted": counted})

    def note_llm(self, llm, trained):
        """Whether vLLM's weights are what its own loader makes of the trainer's."""
        model = llm.llm_engine.model_executor.driver_worker.model_runner.model
        held = {name: value.clone() for name, value in model.named_parameters()}
        model.load_weights(as_served(trained).items())
        self.moments.append({"exact": all(torch.equal(held[name], value) for name, value in model.named_parameters())})
        for name, value in model.named_parameters():
            value.data.copy_(held[name])

    def train(self, trainer, note):
        """`note` is called whenever vLLM is about to sample."""
        self.trainer, llm = trainer, getattr(trainer.vllm_generation, "llm", None)
        sampler = llm or trainer.vllm_generation.vllm_client
        generate = sampler.generate
        sampler.generate = lambda *arguments, **options: (note(), generate(*arguments, **options))[1]
        trainer.train()

    def build(self, trainer_class, config=trl.GRPOConfig, peft_config=None, **settings):
        arguments = config(str(self.folder / "out"), use_vllm=True, **SETTINGS | settings)
        prompts = Dataset.from_dict({"prompt": PROMPTS})
        return trainer_class(self.checkpoint, late_letters, arguments, train_dataset=prompts, peft_config=peft_config)

    def on_server(self, trainer_class, **options):
        trainer = self.build(trainer_class, vllm_mode="server", vllm_server_base_url=self.url, **options)
        self.train(trainer, self.note_server)

    def guide(self):
        """The guide's script, with a tiny model and three steps."""
        script = blocks("trl.md", "python", self.checkpoint, self.url)[0]
        script = script.replace('GRPOConfig("out",', 'GRPOConfig("out", **SETTINGS,').replace("trainer.train()", "")
        names = {"SETTINGS": SETTINGS | {"max_completion_length": 24}}
        exec(script, names)
        self.train(names["trainer"], self.note_server)

    def grpo_lora(self):
        self.on_server(with_refit(trl.GRPOTrainer, self.uri), peft_config=lora())

    def rloo(self):
        self.on_server(with_refit(trl.RLOOTrainer, self.uri), config=trl.RLOOConfig)

    def behind_a_router(self):
        """The address is the router's and then the servers', with commas between them. It notes each server."""
        router, *servers = self.url.split(",")
        trainer_class = with_refit(trl.GRPOTrainer, self.uri, servers=servers)

        def note():
            for self.url in servers:
                self.note_server()

        self.train(self.build(trainer_class, vllm_mode="server", vllm_server_base_url=router), note)

    def audit_of_a_sync_that_sends_nothing(self):
        """TRL's own sync to a server needs NCCL. Here it is broken instead."""
        checks = dict.fromkeys(["init_communicator", "_check_weight_transfer"], mock.DEFAULT)
        with (
            mock.patch.multiple("trl.generation.vllm_client.VLLMClient", create=True, **checks),
            mock.patch("trl.generation.vllm_generation.VLLMGeneration.sync_weights"),
        ):
            self.on_server(with_refit(trl.GRPOTrainer, self.uri, audit="warn"), peft_config=lora())
        assert not getattr(self.trainer.vllm_generation, "lora_sync", False)

    def asynchronous(self, wrap, **options):
        """The trainer, with plain attention in place of TRL's CUDA kernel."""
        module = trl if hasattr(trl, "AsyncGRPOTrainer") else importlib.import_module("trl.experimental.async_grpo")
        settings = {"vllm_server_base_url": self.url, "token_budget": 128}
        arguments = module.AsyncGRPOConfig(str(self.folder / "out"), **SETTINGS | settings | {"max_steps": 2})
        prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS]})
        torch.cuda.get_device_name = lambda _=None: "none"  # TRL asks, for a metric, even on a CPU
        self.trainer = wrap(module.AsyncGRPOTrainer)(
            self.checkpoint, late_letters, arguments, train_dataset=prompts, **options
        )
        transformers.AttentionInterface.register(self.trainer.model.config._attn_implementation, tree_attention)
        return self.trainer

    def async_lora(self):
        wrap = lambda kind: with_refit(kind, self.uri, on_published=self.note_server)  # noqa: E731
        self.asynchronous(wrap, peft_config=lora()).train()

    def async_weight_transfer(self):
        updater = ServerUpdater(VllmServer(self.url), [self.uri])
        follow = lambda report: (updater.update(report.version), self.note_server())  # noqa: E731
        trainer = self.asynchronous(lambda kind: kind)
        trainer.weight_transfer = RefitWeightTransfer(self.uri, "capture.dtype=bfloat16", on_published=follow)
        trainer.train()

    def colocated(self, trainer_class, **options):
        """Every case gets the first one's `LLM`, because one process can hold only one."""
        from tests.peers.engines import launch_vllm  # noqa: F401  # stand-ins for the kernels that a CPU lacks

        with mock.patch("trl.generation.vllm_generation.LLM", shared_llm):
            trainer = self.build(trainer_class, vllm_mode="colocate", vllm_max_model_length=64, **options)
        self.train(trainer, lambda: self.note_llm(trainer.vllm_generation.llm, trainer.model))

    def colocate(self):
        self.colocated(with_refit(trl.GRPOTrainer, self.uri))

    def colocate_lora_asleep(self):
        self.colocated(with_refit(trl.GRPOTrainer, self.uri), peft_config=lora(), vllm_enable_sleep_mode=True)

    def colocate_audit(self):
        names = {"with_refit": with_refit, "GRPOTrainer": trl.GRPOTrainer}
        exec(blocks("trl.md", "python")[1], names)
        self.colocated(names["GRPOTrainer"], peft_config=lora())

    def colocate_audit_of_a_sync_that_skips_a_tensor(self):
        kind = trl.generation.vllm_generation.VLLMGeneration
        every, first = kind._iter_named_params, {}

        def all_but_one(generation):
            for name, value in every(generation):
                yield name, first.setdefault(name, value.clone()) if name == "model.norm.weight" else value

        with mock.patch.object(kind, "_iter_named_params", all_but_one):
            self.colocated(with_refit(trl.GRPOTrainer, self.uri, audit="raise"), learning_rate=0.1)

    def offline_guide(self):
        """The guide to a loop of one's own, with no TRL: its trainer, and then its offline `LLM`."""
        trainer, generator = blocks("own-loop.md", "python", self.checkpoint)
        trained, served = {}, {"__name__": "__main__"}
        exec(trainer, trained)
        with mock.patch("vllm.LLM", shared_llm):
            exec(generator, served)
        self.note_llm(served["llm"], trained["model"])


_llm = []


def shared_llm(model, **options):
    for_cpu = {"enforce_eager": True, "dtype": "bfloat16", "kv_cache_memory_bytes": 10**8, "block_size": 32}
    for_cpu |= {"compilation_config": {"custom_ops": ["none"]}, "enable_sleep_mode": False}  # launch_vllm imitates it
    _llm[:] = _llm or [vllm.LLM(model, **options | for_cpu)]
    vars(_llm[0]).pop("generate", None)
    _llm[0].wake_up()
    return _llm[0]


def tree_attention(module, query, key, value, attention_mask, *, scaling=None, **tree):
    bounds = "tree_cu_chains" if "tree_cu_chains_k" in tree else "tree_cu_seqlens"  # the latter before TRL 1.21
    starts, key_starts = tree[f"{bounds}_q"].tolist(), tree[f"{bounds}_k"].tolist()
    visible = torch.zeros(query.shape[2], key.shape[2], dtype=torch.bool)
    for begin, end, first, last in zip(starts, starts[1:], key_starts, key_starts[1:], strict=False):
        for row in range(begin, end):
            visible[row, tree["tree_kv_index"][first : last - (end - 1 - row)].long()] = True
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, scale=scaling)
    return attended.transpose(1, 2), None


def main(checkpoint, url, *cases):
    for case in cases:
        run, error = Run(case, checkpoint, url), None
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record, run=run: run.warnings.append(record.getMessage())
        logging.getLogger("refit").handlers = [handler]
        try:
            getattr(run, case)()
        except Exception:
            error = traceback.format_exc()
        logs = [entry for entry in run.trainer.state.log_history if "loss" in entry] if run.trainer else []
        result = {"error": error, "moments": run.moments, "logs": logs, "warnings": run.warnings}
        Path(f"{case}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
