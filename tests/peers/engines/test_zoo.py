"""Real engines follow a bfloat16 trainer of each current architecture, as `tour` describes. `--matrix` runs them all.

vLLM runs as an offline LLM, which starts far more cheaply than a server does.
"""

import json
import os
import subprocess
from dataclasses import dataclass, field

import pytest

from refit.stages.engines.servers.updater import ServerUpdater
from tests.peers.engines.servers import ENVIRONMENT, Sglang, Vllm
from tests.peers.engines.tour import tour
from tests.peers.engines.zoo import history

pytestmark = pytest.mark.timeout(1800)
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # only vLLM's GPU runner has drafts
TEXT_ONLY = {"language_model_only": True}


@dataclass
class OfflineCase:
    kind: str
    options: dict = field(default_factory=dict)
    repacked: bool = False
    constant: tuple[str, ...] = ()  # checksums that no checkpoint tensor reaches
    other_histories: bool = False
    reloads_well: bool = True  # whether the engine's own reload equals its cold start
    in_ci: bool = False

    def __str__(self):
        return "-".join([self.kind, *["repacked"] * self.repacked, *self.options])


@dataclass
class ServedCase:
    kind: str
    tp: int = 1
    flags: tuple[str, ...] = ()
    in_ci: bool = False

    def __str__(self):
        return self.kind


OFFLINE = [
    OfflineCase("qwen3_moe"),
    OfflineCase("qwen3_moe", repacked=True, reloads_well=False, in_ci=True),
    OfflineCase("deepseek_v3"),
    OfflineCase("glm4_moe"),
    OfflineCase("qwen3_next", in_ci=True),
    OfflineCase("qwen3_5"),
    OfflineCase("gpt_oss", reloads_well=False),
    OfflineCase("gemma3"),
    OfflineCase("qwen3_vl", TEXT_ONLY),
    OfflineCase("qwen3_vl_moe", TEXT_ONLY),
    OfflineCase("fp8", in_ci=True),
    OfflineCase("qwen3", {"pipeline_parallel_size": 2}),
    OfflineCase("glm4_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    OfflineCase("gpt_oss", {"tensor_parallel_size": 2}, constant=("w2_bias",), reloads_well=False),  # zero on rank 1
    OfflineCase("qwen3", other_histories=True, in_ci=True),
]
SERVED = [
    ServedCase("deepseek_v3", flags=("--disable-chunked-prefix-cache",)),
    ServedCase("gemma3", in_ci=True),
    ServedCase("qwen3_moe", 2, ("--ep-size", "2")),
    ServedCase("glm4_moe"),
    ServedCase("qwen3"),
]


def pytest_generate_tests(metafunc):
    for name, cases in (("offline", OFFLINE), ("served", SERVED)):
        if name in metafunc.fixturenames:
            whole = metafunc.config.getoption("--matrix", default=False)
            metafunc.parametrize(name, [case for case in cases if whole or case.in_ci], ids=str)


def run_offline(root, cases, variables):
    """Gives each case's outcome, and what the process printed."""
    for case in cases:
        (uri,), steps = history(case.kind, root / str(case), 3)
        (root / str(case) / "case.json").write_text(json.dumps(vars(case) | {"uri": uri, "steps": steps}, default=str))
    command = [Vllm.python(), "-m", "tests.peers.engines.offline_llm", *(root / str(case) for case in cases)]
    environment = os.environ | ENVIRONMENT | Vllm(root).command("", ())[1] | variables
    with (root / "vllm.log").open("w") as log:
        status = subprocess.call(command, cwd=root, env=environment, stdout=log, stderr=log, timeout=1500)
    printed = (root / "vllm.log").read_text()
    assert status == 0, printed[-6000:]
    return {str(case): json.loads((root / str(case) / "outcome.json").read_text()) for case in cases}, printed


def test_an_mtp_draft_changes_with_its_target(tmp_path):
    case = OfflineCase("mtp", {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}})
    outcome = run_offline(tmp_path, [case], IN_PROCESS | INTERPRETED)[0][str(case)]
    assert outcome["error"] is None, outcome["error"]
    assert outcome["in_place"] >= 0.99 and outcome["draft"] > 10


@pytest.fixture(scope="module")
def offline_run(request, tmp_path_factory):
    chosen = [getattr(item, "callspec", None) for item in request.session.items]
    cases = [each.params["offline"] for each in chosen if each and "offline" in each.params]
    return run_offline(tmp_path_factory.mktemp("offline"), cases or OFFLINE[-1:], IN_PROCESS)


def test_an_offline_llm_equals_a_cold_start_after_versions_a_rollback_a_reload_and_a_sleep(offline, offline_run):
    outcome = offline_run[0][str(offline)]
    assert outcome["error"] is None, outcome["error"]
    print(offline, outcome)
    if offline.repacked:
        assert outcome["reloaded"] and all(".mlp." in name for name in outcome["reloaded"])
    else:
        assert outcome["in_place"] >= 0.99 and bool(outcome["visual"]) == ("_vl" in offline.kind)


def test_a_process_with_an_llm_exits_in_silence(offline_run):
    assert "cannot schedule new futures" not in offline_run[1] and "Exception ignored" not in offline_run[1]


class Served:
    def __init__(self, server, overrides):
        self.server, updater = server, ServerUpdater(server.driver(), overrides)
        self.update, self.check, self.reload = updater.update, updater.check, server.reload

    def state(self):
        checksums, logprobs = self.server.state()
        ranks = enumerate(checksums if isinstance(checksums, list) else [checksums])
        return {f"{number}:{name}": value for number, rank in ranks for name, value in rank.items()} | {
            "logprobs": logprobs
        }


def images_after_an_install(server, overrides):
    """How many cached image embeddings outlive an install, when SGLang is not asked to flush anything itself."""

    def count_and_add():
        return int(server.call("/weights_checker", {"action": "images"})["message"])

    assert count_and_add() + 1 == count_and_add()
    ServerUpdater(server.driver(mode="in_place", flush=False), overrides).update("v1")
    return count_and_add()


def test_sglang_equals_a_cold_start_after_versions_a_rollback_and_a_reload(served, tmp_path):
    overrides, steps = history(served.kind, tmp_path, 3)
    with Sglang(tmp_path, served.tp) as server:
        report = tour(Served(server.start(steps[1], *served.flags), overrides), steps)
        print(served, report)
        assert report.in_place >= 0.99 and images_after_an_install(server, overrides) == 0
