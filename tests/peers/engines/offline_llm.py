"""Runs under vLLM's interpreter: python -m tests.peers.engines.offline_llm FOLDER...

Each folder has a history of the zoo. An offline LLM follows it, and the outcome goes into the folder's outcome.json.
All but the last run in a forked process, so that vLLM is imported once.
"""

import json
import logging.handlers
import multiprocessing
import sys
import traceback
from collections import deque
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import pytest
import torch
import vllm

import refit
from refit.stages.backends.weights.copies import Kind
from refit.stages.engines.loader.trace import trace
from refit.stages.engines.servers import updater
from refit.stages.engines.servers.vllm import rank_of
from tests.peers.engines import gpu_transforms, launch_vllm, memory  # noqa: F401
from tests.peers.engines.servers import PROMPT
from tests.peers.engines.tour import differing, tour
from tests.peers.engines.vllm_kernels import kernel

FORK = multiprocessing.get_context("fork")
OPTIONS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 256,
    "kv_cache_memory_bytes": 100_000_000,
    "block_size": 32,
    "skip_tokenizer_init": True,
    "compilation_config": {"custom_ops": ["none"]},
}


class Offline:
    def __init__(self, model, uri, options, overrides=()):
        self.llm = vllm.LLM(str(model), **OPTIONS, **options)
        self.subscriber = refit.subscriber(self.llm, uri, *overrides)
        self.update, self.check = self.subscriber.sync, self.subscriber.check

    def state(self):
        """The log-probabilities come from whatever the prefix cache holds."""
        sampling = vllm.SamplingParams(temperature=0, max_tokens=3, logprobs=5, ignore_eos=True, detokenize=False)
        (result,) = self.llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        logprobs = [{token: each.logprob for token, each in step.items()} for step in result.outputs[0].logprobs]
        ranks = self.llm.collective_rpc("compute_weight_checksums") + self.llm.collective_rpc("draft_checksums")
        return {name: value for rank in ranks for name, value in rank.items()} | {"logprobs": logprobs}

    def attributes(self):
        return {name: value for rank in self.llm.collective_rpc("attributes") for name, value in rank.items()}

    def reload(self, path):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})
        assert self.llm.reset_prefix_cache()

    def sleep_and_wake(self):
        """As a trainer that shares the GPU does: the weights wake first, and the cache after the sync."""
        self.llm.sleep(level=2)
        self.llm.wake_up(["weights"])
        assert self.subscriber.version is None
        report = self.update("v2")
        self.llm.wake_up(["kv_cache"])
        return report


def repack_experts():
    """Have the experts' weights changed after loading, by more than Refit can learn."""
    compute = torch.ops._C.cpu_fused_moe

    @kernel
    def prepack_moe_weight(weight, out, isa):
        out.copy_(-weight.flip(-1))

    @kernel
    def cpu_fused_moe(out, x, w13, w2, *rest):
        compute(out, x, -w13.flip(-1), -w2.flip(-1), *rest)


def build_towers():
    """Have vLLM load the vision tower too. These models have no processor, so it serves only text and would skip it."""
    interfaces = import_module("vllm.model_executor.models.interfaces")
    interfaces.SupportsMultiModal._mark_tower_model = lambda *_, **__: nullcontext()


def other_histories(engine, folder, steps, cold):
    """A checkpoint has no name for a tied head, and a history may hold only some tensors. Neither costs a reload."""
    with (
        refit.publisher(uri := f"uri={folder / 'again'}") as publisher,
        refit.subscriber(engine.llm, uri) as subscriber,
    ):
        reports = [subscriber.sync(publisher.publish(steps[number]).version) for number in (1, 2, 1)]
    assert all(report.in_place == 1 and report.wire_bytes < report.total_bytes / 10 for report in reports), reports
    engine.update("v3")
    third, uri = engine.state(), f"uri={folder / 'part'}"
    with (
        refit.publisher(uri, "capture.include=[*.mlp.*]") as publisher,
        refit.subscriber(engine.llm, uri) as strict,
        refit.subscriber(engine.llm, uri, "install.partial=true") as subscriber,
    ):
        version = publisher.publish(steps[1]).version
        with pytest.raises(refit.WeightsError, match=r"is not in it.*install\.partial=true"):
            strict.sync(version)
        assert set(strict.check().unchecked) >= {"model.norm.weight", "model.layers.0.self_attn.q_proj.weight"}
        subscriber.sync(version)
    expected = {name: (cold if ".mlp." in name else third)[name] for name in cold}
    assert differing(engine.state(), expected) == ["logprobs"]


def a_loader_that_reshapes(engine):
    """Some loaders begin by giving a parameter another shape. A trace must not do that to the one that serves."""
    (host,) = engine.llm.collective_rpc(lambda worker: rank_of(worker).engine.host)
    weight, called = host.model.model.norm.weight, deque()  # the trace would copy a list

    def load(parameter, loaded):
        parameter.data = parameter.data.reshape(2, -1)
        called.append(True)
        parameter.data.copy_(loaded.reshape(2, -1))

    weight.weight_loader = load
    before = engine.attributes()
    trace(host, {"model.norm.weight": Kind(weight.dtype, tuple(weight.shape))})
    assert called
    assert not (wrong := differing(engine.attributes(), before)), wrong
    del weight.weight_loader


def a_copy_at_the_first_forward(engine):
    """Some layers keep a weight in a second form, which the engine never refreshes."""

    def keep(layer, _):
        vars(layer).setdefault("wide", layer.weight.float())

    engine.llm.apply_model(lambda model: model.model.layers[0].mlp.down_proj.register_forward_pre_hook(keep))

    def is_current(model):
        layer = model.model.layers[0].mlp.down_proj
        return torch.equal(layer.wide, layer.weight.float())

    engine.state()
    for version in ("v1", "v3"):
        assert engine.update(version) and all(engine.llm.apply_model(is_current))


def weights_without_scales(engine, folder, steps, cold):
    uri, refusal = f"uri={folder / 'bare'}", ""
    with refit.publisher(uri, "capture.exclude=[*scale_inv]") as publisher, refit.subscriber(engine.llm, uri) as bare:
        try:
            bare.sync(publisher.publish(steps[0]).version)
        except refit.WeightsError as error:
            refusal = str(error)
    assert "without their scales" in refusal and not differing(engine.state(), cold)


def follow(folder):
    case, warnings = json.loads((folder / "case.json").read_text()), logging.handlers.BufferingHandler(1000)
    warnings.setLevel(logging.WARNING), updater.log.addHandler(warnings)
    try:
        if case["repacked"]:
            repack_experts()
        if case["gpu"]:
            gpu_transforms.in_vllm(case["gpu"])
            # As on a GPU. On a CPU it spawns its workers, which would each import it again.
            import_module("vllm.v1.executor.multiproc_executor").get_mp_context = lambda: FORK
        build_towers()
        engine = Offline(case["steps"][1], case["uri"], case["options"])
        cold, before = engine.state(), engine.attributes()
        first = engine.check("v2")  # which traces the loader
        assert not (wrong := differing(engine.attributes(), before)), wrong
        assert first.matches and engine.state() == cold, first
        report = tour(engine, case["steps"], case["reloads_well"], case["constant"], case["reloads"])
        assert engine.check("v2").unchecked == first.unchecked
        assert engine.update() is not None and engine.update() is None and engine.subscriber.version == "v3"
        assert engine.sleep_and_wake().repaired
        assert not (wrong := differing(engine.state(), cold)), wrong
        if case["kind"] == "fp8":
            weights_without_scales(engine, folder, case["steps"], cold)
        if case["oddities"]:
            other_histories(engine, folder, case["steps"], cold)
            a_loader_that_reshapes(engine)
            a_copy_at_the_first_forward(engine)
        outcome = {"error": None, "in_place": report.in_place, "reloaded": report.reloaded}
        outcome |= {"unchecked": first.unchecked, "warnings": [record.getMessage() for record in warnings.buffer]}
        outcome |= {part: sum(f"{part}." in name for name in cold) for part in ("draft", "visual")}
        if case["small_steps"]:
            with refit.subscriber(engine.llm, *case["small_steps"]) as subscriber:
                outcome["memory"] = memory.follow(subscriber.sync, lambda: engine.llm.collective_rpc("peak_memory"))
    except Exception:
        outcome = {"error": traceback.format_exc()}
    (folder / "outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    *forked, last = map(Path, sys.argv[1:])
    for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core", "refit.stages.engines.servers.rank"):
        import_module(module)
    for each in forked:
        process = FORK.Process(target=follow, args=(each,))
        process.start()
        process.join(600)
        process.kill()
    follow(last)
