"""Real engines follow a bfloat16 trainer of each current architecture, as `tour` describes. `--matrix` runs them all.

vLLM runs as an offline LLM, which starts far more cheaply than a server does. With one rank, only Qwen3-Next also
runs with its engine core in another process. gpt-oss and the repacked Qwen3-MoE are compared only with a cold start,
because vLLM's own reload differs there.
"""

import json
import os
import re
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
    oddities: bool = False  # other histories, a loader that reshapes, and a copy of a weight
    warning: str = ""  # the only one, as a pattern
    variables: dict = field(default_factory=lambda: IN_PROCESS)
    reloads_well: bool = True  # whether the engine's own reload equals its cold start
    reloads: bool = True  # whether that is tried at all
    gpu: str = ""  # whose transforms are switched in
    small_steps: tuple[str, ...] = ()  # the overrides of a second history, on which memory is measured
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
        return self.kind + "-pp2" * ("--pp-size" in self.flags)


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
    OfflineCase("mtp", warning=r"loader skips 'model\.layers\.2\."),  # with no draft model
    OfflineCase("qwen3", oddities=True, in_ci=True),
]
DRAFT = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
SHARED_ONLY = r"skips '\S+2\.embed_tokens\.weight'; '\S+2\.shared_head\.head\.weight', so"
ALONE = [
    # The draft uses the target's embedding and head, and not the checkpoint's copies of them.
    OfflineCase("mtp", DRAFT, warning=SHARED_ONLY, variables=IN_PROCESS | INTERPRETED, in_ci=True),
    OfflineCase("qwen3_next", variables={}),  # as by default, with vLLM's core in another process
]
SERVED = [
    ServedCase("deepseek_v3", flags=("--disable-chunked-prefix-cache",)),
    ServedCase("gemma3", in_ci=True),
    ServedCase("qwen3_moe", 2, ("--ep-size", "2")),
    ServedCase("glm4_moe"),
    ServedCase("qwen3"),
    ServedCase("qwen3_next"),
    ServedCase("qwen3_5"),
    ServedCase("qwen3_vl", flags=("--disable-multimodal",)),
    ServedCase("fp8"),
    ServedCase("gpt_oss", flags=("--attention-backend", "intel_amx")),
    ServedCase("glm4_moe", flags=("--pp-size", "2")),
]


def pytest_generate_tests(metafunc):
    for name, cases in (("offline", OFFLINE), ("alone", ALONE), ("served", SERVED)):
        if name in metafunc.fixturenames:
            whole = metafunc.config.getoption("--matrix", default=False)
            metafunc.parametrize(name, [case for case in cases if whole or case.in_ci], ids=str)


def run_in_vllm(module, arguments, root, variables):
    """Gives what the module printed."""
    command = [Vllm.python(), "-m", f"tests.peers.engines.{module}", *arguments]
    environment = os.environ | ENVIRONMENT | Vllm(root).command("", ())[1] | variables
    with (root / "vllm.log").open("w") as log:
        status = subprocess.call(command, cwd=root, env=environment, stdout=log, stderr=log, timeout=1500)
    printed = (root / "vllm.log").read_text()
    assert status == 0, printed[-6000:]
    return printed


def run_offline(root, cases, histories=None):
    """Gives each case's outcome, and what the process printed. Each gets a history, unless `histories` has them."""
    folders = [root / f"{number}-{case}" for number, case in enumerate(cases)]
    for number, (case, folder) in enumerate(zip(cases, folders, strict=True)):
        folder.mkdir()
        (uri,), steps = histories[number] if histories else history(case.kind, folder, 3)
        (folder / "case.json").write_text(json.dumps(vars(case) | {"uri": uri, "steps": steps}, default=str))
    printed = run_in_vllm("offline_llm", folders, root, cases[0].variables)
    return [json.loads((folder / "outcome.json").read_text()) for folder in folders], printed


def judge(case, outcome):
    assert outcome["error"] is None, outcome["error"]
    print(case, outcome)
    assert [bool(re.search(case.warning, each)) for each in outcome["warnings"]] == [True] * bool(case.warning)
    assert bool(outcome["visual"]) == ("_vl" in case.kind) and (outcome["draft"] > 10) == (case.options == DRAFT)
    if case.repacked:
        assert outcome["reloaded"] and all(".mlp." in name for name in outcome["reloaded"])
        assert outcome["unchecked"] == outcome["reloaded"]
    else:
        assert outcome["in_place"] >= 0.99
        assert all(name.endswith(".mlp.gate.weight") for name in outcome["reloaded"])  # narrowed from float32
        assert all(".layers.2." in name and case.warning for name in {*outcome["unchecked"]} - {*outcome["reloaded"]})


def silent(printed):
    return "cannot schedule new futures" not in printed and "Exception ignored" not in printed


def test_an_llm_with_an_mtp_draft_or_with_its_core_in_another_process_does_the_same(alone, tmp_path):
    (outcome,), printed = run_offline(tmp_path, [alone])
    judge(alone, outcome)
    assert silent(printed)


@pytest.fixture(scope="module")
def offline_run(request, tmp_path_factory):
    chosen = [getattr(item, "callspec", None) for item in request.session.items]
    cases = [each.params["offline"] for each in chosen if each and "offline" in each.params] or OFFLINE[-1:]
    outcomes, printed = run_offline(tmp_path_factory.mktemp("offline"), cases)
    return dict(zip(map(str, cases), outcomes, strict=True)), printed


def test_an_offline_llm_equals_a_cold_start_after_versions_a_rollback_a_reload_and_a_sleep(offline, offline_run):
    judge(offline, offline_run[0][str(offline)])


def test_a_process_with_an_llm_exits_in_silence(offline_run):
    assert silent(offline_run[1])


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


def test_sglang_equals_a_cold_start_after_versions_a_rollback_and_a_reload(served, tmp_path, caplog):
    overrides, steps = history(served.kind, tmp_path, 3)
    with Sglang(tmp_path, served.tp) as server:
        report = tour(Served(server.start(steps[1], *served.flags, FORK_RANKS="1"), overrides), steps)
        print(served, report)
        assert report.in_place >= 0.99 and images_after_an_install(server, overrides) == 0
    assert not [record.message for record in caplog.records if record.name.endswith("servers.updater")]


def test_in_the_matrix_sglang_follows_scales_that_have_lost_their_loaders(tmp_path):
    overrides, steps = history("fp8", tmp_path, 3)
    with Sglang(tmp_path) as server:
        server.start(steps[1], FORK_RANKS="1", FP8_AS_ON_A_CPU="1")
        assert tour(Served(server, overrides), steps, reloads=False).in_place == 1
