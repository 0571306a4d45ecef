"""A real Trainer that waits for two real vLLM servers, through the faults of a long run."""

import contextlib
import os
import re
import shlex
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from refit.pipeline.cli.main import main
from refit.stages.backends.control.server import Server as ControlPlane
from refit.stages.trainers.callback import RefitCallback
from tests.peers.engines.models import checkpoints
from tests.peers.engines.rig import following
from tests.peers.engines.servers import OPENER, ROOT, Vllm, free_port, until

pytestmark = [pytest.mark.timeout(1200), pytest.mark.filterwarnings("ignore:.*pin_memory")]
KILL, RESTARTED, LOSE, NAN, ROLL_BACK, RELEASE, LAST = 2, 3, 4, 5, 6, 8, 9
ALONE = threading.Lock()  # in a batch with another, a request may be rounded differently


def rollout(server):
    """One token, from nothing cached: the version that the server reports for it, and its log-probabilities."""
    options = {"logprobs": 5, "return_weight_versions": True, "cache_salt": uuid.uuid4().hex}
    with ALONE:
        (choice,) = server.call("/v1/completions", server.request(1) | options)["choices"]
    (span,) = choice["weight_versions"]
    return span["version"], choice["logprobs"]["top_logprobs"]


@contextlib.contextmanager
def clients(servers):
    """A client for each server, which asks again and again. Yields a list of rollouts for each."""
    done, rollouts = threading.Event(), [[] for _ in servers]

    def ask(server, seen):
        while not done.wait(0.3):
            with contextlib.suppress(OSError):  # the server is down
                seen.append(rollout(server))

    with ThreadPoolExecutor() as threads:
        asking = threads.map(ask, servers, rollouts)
        try:
            yield rollouts
        finally:
            done.set()
        list(asking)


def from_the_guide(uri, servers, metrics):
    """The overrides of the guide's first command, at this test's addresses."""
    command = re.search(r"```sh\n(.*?)```", (ROOT / "docs/guides/production.md").read_text(), re.DOTALL)[1]
    for old, new in [("/data/run1", uri), ("gpu1:8000", servers[0].url), ("gpu2:8000", servers[1].url)]:
        command = command.replace(old, str(new))
    words = shlex.split(command.replace("\\\n", "").replace("0.0.0.0:9400", metrics))
    return [word for word in words[2:] if not word.startswith("ready_address")]


class Story(transformers.TrainerCallback):
    """Injects the faults. It runs before the callback that publishes, and notes what the step before left serving."""

    def __init__(self, folder, servers, probe):
        self.folder, self.servers, self.probe = folder, servers, probe
        self.uri, self.served, self.lost = f"uri={folder / 'run'}", {}, None

    def on_train_begin(self, args, state, control, model, **_):
        model.save_pretrained(self.folder / "step-0")

    def on_step_begin(self, args, state, control, **_):
        step = state.global_step
        self.served[step] = [rollout(server)[0] for server in self.servers if server.process]
        if step + 1 == ROLL_BACK:
            assert main(["rollback", self.uri, f"version=step-{NAN - 1}"]) == 0

    def on_step_end(self, args, state, control, model, **_):
        step, embedding = state.global_step, model.get_input_embeddings().weight.data
        embedding[-1, 0] = torch.nan if step == NAN else 0  # of a token that is in no prompt
        model.save_pretrained(self.folder / f"step-{step}")
        if step == KILL:
            self.servers[1].kill()
        if step == RESTARTED:
            assert self.probe("/ready/0") == 200 and self.probe("/ready/1") == 503 and self.probe("/live") == 200
            self.servers[1].start(self.folder / "step0")
            until(lambda: self.probe() == 200, "catching up after the restart")
        if step == LOSE:
            os.kill(self.probe.pid, signal.SIGSTOP)  # so that no server reads the delta before it is lost
            self.before = self.objects()
        if step == RELEASE:
            assert main(["rollback", self.uri, "release=true"]) == 0

    def published(self, report):
        if report.version == f"step-{LOSE}":
            self.lost = max(
                self.objects() - self.before, key=lambda path: path.stat().st_size * (path.suffix != ".json")
            )
            self.lost.unlink()
            os.kill(self.probe.pid, signal.SIGCONT)

    def objects(self):
        return {path for path in (self.folder / "run").rglob("*") if path.is_file()}


def test_training_outlives_a_restart_a_lost_delta_a_nan_and_a_rollback_and_no_rollout_is_mislabelled(tmp_path):
    (base,), metrics = checkpoints("moe", tmp_path, 1), f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor())
        for name in "ab":
            (tmp_path / name).mkdir()
        servers = [stack.enter_context(Vllm(tmp_path / name)) for name in "ab"]
        list(threads.map(lambda server: server.start(base), servers))
        control = stack.enter_context(ControlPlane("127.0.0.1:0"))
        shared = ["announce=grpc", f"control.address={control.address}", "control.ttl_s=10"]

        typed = from_the_guide(tmp_path / "run", servers, metrics)
        with following(tmp_path, *typed, *shared) as probe, clients(servers) as rollouts:
            until(probe, "an answer from the probe")
            story = Story(tmp_path, servers, probe)

            def published(report):
                story.published(report)
                if report.version == "step-0":  # a server counts as a generator once it has answered its follower
                    until(lambda: probe() == 200, "readiness")

            settings = story.uri, *shared, "capture.nonfinite=warn"  # so that there is a bad version to roll back from
            callback = RefitCallback(*settings, version="step-{step}", wait=True, on_published=published)
            stack.callback(callback.close)
            tokens = torch.randint(200, (8, 16), generator=torch.Generator().manual_seed(0))
            usual = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
            transformers.Trainer(
                transformers.AutoModelForCausalLM.from_pretrained(base),
                transformers.TrainingArguments(tmp_path / "out", max_steps=LAST, learning_rate=2e-4, **usual),
                train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
                callbacks=[story, callback],
            ).train()
            for server, seen in zip(servers, rollouts, strict=True):
                until(lambda: seen[-1][0] == f"step-{LAST}", f"the last version on {server.url}")  # noqa: B023
            with OPENER.open(f"http://{metrics}/metrics", timeout=30) as page:
                families = text_string_to_metric_families(page.read().decode())
            measured = {sample.name: sample.value for family in families for sample in family.samples}

        held = dict.fromkeys(range(ROLL_BACK, RELEASE), NAN - 1)
        assert story.served == {
            step: [f"step-{held.get(step, step)}"] * (1 if step == KILL else 2) for step in range(LAST)
        }
        expected = {}
        for label in {label for seen in rollouts for label, _ in seen}:
            servers[0].reload(base if label == "default" else tmp_path / label)
            expected[label] = rollout(servers[0])[1]
    assert story.lost and len({str(each) for each in expected.values()}) >= LAST - 3
    assert all(logprobs == expected[label] for seen in rollouts for label, logprobs in seen)
    assert measured["refit_errors_total"] > 0 and measured["refit_lag_versions"] == 0
    pauses = [int(each) for each in re.findall(r"paused (\d+) ms", (tmp_path / "follow.log").read_text())]
    assert measured["refit_blocked_seconds_sum"] == pytest.approx(sum(pauses) / 1e3, abs=0.001 * len(pauses))
