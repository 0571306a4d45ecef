"""Real engines follow in place with their H100 and B200 transforms switched in. `--matrix` runs them all.

Memory is measured on shards of 100 to 150 MB. It includes learning the layouts, but not loading Refit's code.
"""

import functools
import itertools
import json
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

import refit
from refit.pipeline.errors import WeightsError
from refit.stages.engines.servers.updater import ServerUpdater
from tests.peers.engines import memory
from tests.peers.engines.servers import Sglang
from tests.peers.engines.test_zoo import IN_PROCESS, OfflineCase, Served, judge, run_in_vllm, run_offline
from tests.peers.engines.tour import tour
from tests.peers.engines.zoo import history

pytestmark = pytest.mark.timeout(1800)
MOST_MEMORY = 0.15  # of a rank's shard
WIDE = {"hidden_size": 384, "moe_intermediate_size": 256, "num_hidden_layers": 3}
# 100-150 MB a rank, so that a few buffers, each tensor's Python objects and a spare of two experts weigh little.
MEASURED_SIZES = {
    "qwen3_moe": WIDE | {"num_experts": 72},
    "deepseek_v3": WIDE | {"n_routed_experts": 104},
    "gpt_oss": {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 128},
    "fp8": {"hidden_size": 1024, "intermediate_size": 768, "vocab_size": 8192, "num_attention_heads": 8}
    | {"num_hidden_layers": 24, "layer_types": ["full_attention"] * 24},
    "fp8_moe": WIDE | {"hidden_size": 768, "num_experts": 80},
}
PER_RANK = ("intermediate_size", "moe_intermediate_size", "vocab_size")
SGLANG_FLAGS = {"deepseek_v3": ["--disable-chunked-prefix-cache"], "gpt_oss": ["--attention-backend", "intel_amx"]}


class Case(NamedTuple):
    kind: str
    gpu: str
    tp: int = 1
    measured: bool = True  # whether memory is; if not, the model is tiny

    def __str__(self):
        return f"{self.kind}-{self.gpu}-tp{self.tp}"


MATRIX = [Case(*each) for each in itertools.product(MEASURED_SIZES, ("H100", "B200"), (1, 2))]
TINY = [("qwen3_moe", "H100"), ("fp8", "H100"), ("gpt_oss", "B200"), ("fp8_moe", "B200")]
IN_CI = {"in_vllm": [Case(*each, measured=False) for each in TINY], "in_sglang": [Case("qwen3_moe", "B200")]}


def pytest_generate_tests(metafunc):
    for name in IN_CI.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, MATRIX if metafunc.config.getoption("--matrix", False) else IN_CI[name], ids=str)


def small_step(weights):
    """Flips the sign of 1% of the elements in bfloat16, and of 0.5% in FP8, where real steps change far fewer."""
    for tensor in (tensor for name, tensor in weights.items() if "scale_inv" not in name):
        highest_bytes = tensor.view(-1, 1).view(torch.uint8)[:, -1]
        highest_bytes[torch.randint(tensor.numel(), (tensor.nbytes // 200,))] ^= 128
    return weights


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives the zoo's history of a model, and the overrides of one that takes small steps from its second version."""

    @functools.cache
    def publish(kind, tp, measured):
        folder = tmp_path_factory.mktemp(kind)
        if not measured:
            return history(kind, folder, 3), ()
        sizes = {key: size * tp if key in PER_RANK else size for key, size in MEASURED_SIZES[kind].items()}
        overrides, steps = history(kind, folder, 3, **sizes)
        small_steps = f"uri={folder / 'small'}", f"seed={steps[1]}"
        with refit.publisher(*small_steps) as publisher:
            weights = load_file(steps[1] / "model.safetensors")
            for _ in range(3):
                publisher.publish(small_step(weights))
        return (overrides, steps), small_steps

    return publish


@pytest.fixture(scope="module")
def vllm_outcomes(request, published, tmp_path_factory):
    """Of all the chosen cases, so that vLLM is imported once."""
    chosen = (item.callspec.params["in_vllm"] for item in request.session.items if "in_vllm" in item.fixturenames)
    cases = {case: published(case.kind, case.tp, case.measured) for case in chosen}
    variables = IN_PROCESS | (memory.ONE_HEAP if any(case.measured for case in cases) else {})
    common = {"constant": ("w2_bias",), "variables": variables, "reloads": False}
    offline = [
        OfflineCase(case.kind, {"tensor_parallel_size": case.tp}, gpu=case.gpu, small_steps=small_steps, **common)
        for case, (_, small_steps) in cases.items()
    ]
    outcomes, _ = run_offline(tmp_path_factory.mktemp("vllm"), offline, [each for each, _ in cases.values()])
    return dict(zip(cases, zip(offline, outcomes, strict=True), strict=True))


def test_vllm_follows_in_place_in_little_memory_and_equals_a_cold_start(in_vllm, vllm_outcomes):
    offline, outcome = vllm_outcomes[in_vllm]
    judge(offline, outcome)
    assert not in_vllm.measured or max(outcome["memory"]) <= MOST_MEMORY


def test_vllm_takes_up_kv_cache_scales_and_refuses_the_reloads_that_would_fail(tmp_path):
    run_in_vllm("offline_reloads", [tmp_path], tmp_path, IN_PROCESS)


def test_sglang_follows_in_place_in_little_memory_and_equals_a_cold_start(in_sglang, published, tmp_path):
    kind, gpu, tp, _ = in_sglang
    (overrides, steps), small_steps = published(kind, tp, True)
    with Sglang(tmp_path, tp) as server:
        server.start(steps[1], *SGLANG_FLAGS.get(kind, ()), FORK_RANKS="1", AS_ON=gpu, **memory.ONE_HEAP)
        report = tour(Served(server, overrides), steps, constant=("w2_weight_bias",), reloads=False)
        peaks = memory.follow(
            Served(server, small_steps).update,
            lambda: json.loads(server.call("/weights_checker", {"action": "memory"})["message"]),
        )
    print(in_sglang, {"in_place": report.in_place, "memory": peaks})
    assert report.in_place >= 0.99 and max(peaks) <= MOST_MEMORY, report


def test_sglang_on_a_b200_follows_float_scales_through_a_mirror(tmp_path):
    """It requantises those, and then its own loader can no longer load them."""
    overrides, steps = history("fp8_moe", tmp_path, 3, "capture.scales=float")
    with Sglang(tmp_path) as server:
        report = tour(Served(server.start(steps[1], FORK_RANKS="1", AS_ON="B200"), overrides), steps, reloads=False)
    assert report.in_place < 0.5


def test_in_the_matrix_sglang_is_refused_untouched_where_it_has_quantised_the_weights_itself(tmp_path):
    overrides, steps = history("qwen3", tmp_path, 2)
    with Sglang(tmp_path) as server:
        before = server.start(steps[0], FORK_RANKS="1", SHRINK_WEIGHTS="1").checksums()
        with pytest.raises(WeightsError, match=r"can no longer load the 'weight'.*--quantization"):
            ServerUpdater(server.driver(), overrides).update("v2")
        assert server.checksums() == before
