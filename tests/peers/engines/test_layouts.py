"""Real engines follow in place with their H100 and B200 transforms switched in. `--matrix` runs them all."""

import pytest

from refit.pipeline.errors import WeightsError
from refit.stages.engines.servers.updater import ServerUpdater
from tests.peers.engines.servers import Sglang
from tests.peers.engines.test_zoo import IN_PROCESS, OfflineCase, Served, judge, run_in_vllm, run_offline
from tests.peers.engines.tour import tour
from tests.peers.engines.zoo import history

pytestmark = pytest.mark.timeout(1800)
KINDS = ("qwen3_moe", "deepseek_v3", "gpt_oss", "fp8", "fp8_moe")
IN_CI = {"H100": ("qwen3_moe", "fp8"), "B200": ("gpt_oss", "fp8_moe")}
SGLANG_FLAGS = {"deepseek_v3": ["--disable-chunked-prefix-cache"], "gpt_oss": ["--attention-backend", "intel_amx"]}


def pytest_generate_tests(metafunc):
    matrix, sizes = metafunc.config.getoption("--matrix", default=False), (1, 2)
    if "kinds" in metafunc.fixturenames:
        cases = [(gpu, KINDS if matrix else IN_CI[gpu], tp) for gpu in IN_CI for tp in sizes[: 1 + matrix]]
        metafunc.parametrize(("gpu", "kinds", "tp"), cases, ids=[f"{gpu}-tp{tp}" for gpu, _, tp in cases])
    if "kind" in metafunc.fixturenames:
        cases = [("B200", kind, tp) for kind in KINDS for tp in sizes] + [("H100", "fp8_moe", tp) for tp in sizes]
        metafunc.parametrize(("gpu", "kind", "tp"), cases if matrix else [("B200", "qwen3_moe", 1)])


def test_vllm_follows_in_place_and_equals_a_cold_start(gpu, kinds, tp, tmp_path):
    options, variables = {"tensor_parallel_size": tp}, IN_PROCESS | {"AS_ON": gpu}
    cases = [OfflineCase(kind, options, constant=("w2_bias",), variables=variables, reloads=False) for kind in kinds]
    outcomes, _ = run_offline(tmp_path, cases)
    for case in cases:
        judge(case, outcomes[str(case)])


def test_vllm_takes_up_kv_cache_scales_and_refuses_the_reloads_that_would_fail(tmp_path):
    run_in_vllm("offline_reloads", [tmp_path], tmp_path, IN_PROCESS)


def test_sglang_follows_in_place_and_equals_a_cold_start(gpu, kind, tp, tmp_path):
    wide = {"moe_intermediate_size": 128} if kind in ("qwen3_moe", "deepseek_v3") else {}  # TRT-LLM's blocks must fit
    overrides, steps = history(kind, tmp_path, 3, **wide)
    with Sglang(tmp_path, tp) as server:
        server.start(steps[1], *SGLANG_FLAGS.get(kind, ()), FORK_RANKS="1", AS_ON=gpu)
        report = tour(Served(server, overrides), steps, constant=("w2_weight_bias",), reloads=False)
    assert report.in_place >= 0.99, report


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
