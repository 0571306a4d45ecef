"""Real vLLM servers that start from a history with --load-format refit, and follow it by themselves.

Each token's log-probability is compared with what transformers gives for the version in its label.
"""

import contextlib
import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import refit
from refit.pipeline.config.build import open_history
from refit.pipeline.config.compose import compose
from tests.peers.engines.models import CONFIGS
from tests.peers.engines.rig import fetch, from_the_readme, router
from tests.peers.engines.servers import ENVIRONMENT, KEY, PROMPT, Vllm, until
from tests.stages.trainers.models import save_tiny_llama

pytestmark = pytest.mark.timeout(900)
TOLERANCE = 0.2  # nats, between vLLM in bfloat16 and transformers in float32

# The steps are small, because bfloat16's rounding grows with the weights. There are eight prompts, because one answer
# may end after a token or two, which a step can leave as likely as they were.
YOUR_CODE = """
import sys, torch, tests.peers.engines.vision, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).requires_grad_(False)
batches = [[[3, 4, 5]] * 8] * 4
torch.manual_seed(0)

def error(choice):
    tokens = torch.tensor([3, 4, 5, *choice.token_ids])
    expected = model(tokens[None, :-1]).logits[0, 2:].log_softmax(-1).gather(1, tokens[3:, None])[:, 0]
    return (expected - torch.tensor(choice.logprobs.token_logprobs)).abs().max().item()

def train_step(model, rollouts):
    on_policy = max(map(error, rollouts.choices))
    for weight in model.parameters():
        weight += (torch.rand(weight.shape) < 0.3) * torch.randn(weight.shape) * 0.1
    print("errors", on_policy, max(map(error, rollouts.choices)))
"""


def test_the_readmes_two_processes_train_on_policy(tmp_path):
    with ThreadPoolExecutor() as threads, Vllm(tmp_path, tokenizer=True) as server:
        (uri, *flags), loop = from_the_readme(tmp_path / "run", server.port)
        command = [server.python(), "-c", YOUR_CODE + loop, save_tiny_llama(tmp_path / "base", hidden_size=64)]
        with subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True) as trainer:
            variables = {"VLLM_SERVER_DEV_MODE": "0", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
            starting = threads.submit(server.start, uri, *flags, **variables)
            try:
                until(
                    lambda: trainer.poll() is not None or (starting.done() and not starting.result()), "training", 600
                )
            finally:
                trainer.kill()
            printed = trainer.stdout.read()
        assert trainer.returncode == 0
        assert f'refit_server_ready{{server="{server.url}"}} 1.0' in server.call("/metrics").decode()
        assert list(tmp_path.glob("cache/refit/*/model/model.safetensors"))
        server.process.terminate()
        assert server.process.wait(120) == 0 and not list(tmp_path.glob("cache/refit/*/model"))
    errors = [tuple(map(float, pair)) for pair in re.findall(r"errors (\S+) (\S+)", printed)]
    assert len(errors) == 4 and all(on_policy < TOLERANCE < a_step_later for on_policy, a_step_later in errors), errors


def sample(url, demand=None, tokens=24, wait_s=None, key=KEY):
    body = {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    body |= {"return_tokens_as_token_ids": True, "return_weight_versions": True}
    headers = {"Authorization": f"Bearer {key}", "Refit-Min-Version": demand, "Refit-Max-Wait": wait_s}
    headers = {name: str(value) for name, value in headers.items() if value is not None}
    status, answer = fetch(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    return status, json.loads(answer)["choices"][0] if status == 200 else answer.decode()


class Trainer:
    """Keeps the weights of each entry that it publishes, by the entry's label."""

    def __init__(self, uri, history):
        torch.manual_seed(0)
        self.uri, self.history, self.publisher = uri, history, refit.publisher(uri)
        self.model = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"](), dtype=torch.bfloat16)
        self.reference = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"](), dtype=torch.float32)
        self.published, self.newest = {}, None

    @torch.no_grad()
    def step(self, step):
        for weight in self.model.parameters():
            weight += (torch.rand(weight.shape) < 0.1) * torch.randn(weight.shape) * 0.1
        self.publisher.publish(self.model, version=f"step-{step}")
        entry = self.history.newest()
        self.published[entry.label] = entry, {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.newest = entry
        return entry

    def resume(self, step):
        self.publisher.close()
        self.publisher = refit.publisher(self.uri)
        self.model.load_state_dict(self.published[f"step-{step}"][1])

    @torch.no_grad()
    def errors(self, label, choice):
        """How far each token's log-probability is from that under the labelled weights."""
        self.reference.load_state_dict(self.published[label][1])
        tokens = torch.tensor(PROMPT + choice["token_ids"])
        logprobs = self.reference(tokens[None, :-1]).logits[0, len(PROMPT) - 1 :].log_softmax(-1)
        expected = logprobs.gather(1, tokens[len(PROMPT) :, None])[:, 0]
        return (expected - torch.tensor(choice["logprobs"]["token_logprobs"])).abs()


def test_replicas_come_die_sleep_and_go_back_and_every_token_is_of_the_version_in_its_label(tmp_path):
    uri, rollouts, done = f"uri={tmp_path / 'run'}", [], threading.Event()
    with contextlib.ExitStack() as stack:
        trainer = Trainer(uri, stack.enter_context(open_history(compose([uri]))).history)
        stack.callback(lambda: trainer.publisher.close())
        threads = stack.enter_context(ThreadPoolExecutor(8))
        stack.callback(done.set)
        for name in "abc":
            (tmp_path / name).mkdir()
        flags = "--load-format", "refit", "--api-key", KEY, "--download-dir", tmp_path / "downloads"
        a, b, c = replicas = [stack.enter_context(Vllm(tmp_path / name, length=512, flags=flags)) for name in "abc"]
        front = stack.enter_context(router(replicas))

        def start(replica):
            replica.start(tmp_path / "run", VLLM_SERVER_DEV_MODE=str(int(replica is a)))  # for /sleep and /pause

        def client():
            while not done.wait(0.2):
                demand = trainer.newest
                status, choice = sample(front.url, demand and demand.version, wait_s=2)
                assert status in (200, 503), choice
                rollouts.extend([(demand, choice)] if status == 200 else [])

        def ask(replica, entry):
            status, choice = sample(replica.url, entry.version, tokens=4)
            assert status == 200, choice
            rollouts.append((entry, choice))

        def in_flight(demands, change):
            """The answers to long requests, which are halted after their first tokens until `change` is installed."""
            count = re.compile(rb"^vllm:prompt_tokens_total\S* (\S+)", re.MULTILINE)
            begun = float(count.search(a.call("/metrics"))[1]) + len(demands) * len(PROMPT)
            requests = [threads.submit(sample, a.url, demand, 400) for demand in demands]
            until(lambda: float(count.search(a.call("/metrics"))[1]) >= begun, "the requests' first tokens")
            a.call("/pause?mode=keep&clear_cache=false", {})
            entry = change()
            until(lambda: a.version() == entry.label, "the install")
            a.call("/resume", {})
            return entry, *(request.result() for request in requests)

        trainer.step(0)
        list(threads.map(start, [a, b]))
        rollouts.append((None, in_flight(["step-0"], lambda: trainer.step(1))[1][1]))
        assert [span["version"] for span in rollouts[0][1]["weight_versions"]] == ["step-0", "step-1"]
        clients = [threads.submit(client) for _ in range(2)]

        early = threads.submit(sample, b.url, "step-2")
        assert sample(b.url, "step-2", key="wrong")[0] == 401 and fetch(f"{b.url}/v1/refit/servers", None, {})[0] == 401
        assert sample(b.url, "../step-2")[0] == sample(b.url, "step-1", wait_s="soon")[0] == 400
        status, refusal = sample(b.url, "step-2", wait_s=0)
        assert status == 503 and "step-2 is not published" in refusal and not early.done()
        status, refusal = fetch(f"{b.url}/health", None, {"Refit-Min-Version": "step-2", "Refit-Max-Wait": "0"})
        assert status == 503 and b"step-" not in refusal and str(tmp_path).encode() not in refusal
        rollouts.append((trainer.step(2), early.result()[1]))

        joining = threads.submit(start, c)
        trainer.step(3), joining.result()
        rollouts.append((None, sample(c.url)[1]))  # its very first answer is verified and labelled
        ask(c, trainer.step(4))
        until(lambda: c in front.answered, "a request to the new replica")
        b.kill()
        ask(a, trainer.step(5))

        a.call("/sleep?level=2&mode=keep", {})
        trainer.step(6), a.wake()
        rollouts.append((trainer.newest, sample(a.url)[1]))

        trainer.resume(2)
        ask(a, trainer.step(3))
        assert sample(c.url, "step-4", wait_s=0)[0] == 503  # the one that it has served is superseded
        ask(c, trainer.step(4)), ask(a, trainer.step(5))

        done.set()
        for each in clients:
            each.result()
        held, too_new, content = in_flight(["step-5", "step-3"], lambda: refit.rollback(uri, version="step-3"))
        assert too_new[0] == 503 and "rollback" in too_new[1]
        rollouts.append((held, content[1]))
        assert rollouts[-1][1]["weight_versions"][-1]["version"] == held.label != "step-3"
        until(lambda: c.call("/v1/refit/servers")["servers"][0]["version"] == held.label, "the other's rollback")
        assert "A rollback holds it" in sample(c.url, "step-5", wait_s=0)[1]
        (row,) = c.call("/v1/refit/servers")["servers"]
        assert (row["url"], row["number"], row["state"]) == (c.url, held.number, "ready")

    labels, errors, under_the_first = set(), [], []
    for demand, choice in rollouts:
        assert sum(span["end"] - span["start"] for span in choice["weight_versions"]) == len(choice["token_ids"])
        for span in choice["weight_versions"]:
            label, tokens = span["version"], slice(span["start"], span["end"])
            assert demand is None or trainer.published[label][0].number >= demand.number
            labels.add(label), errors.append(trainer.errors(label, choice)[tokens])
            if label == "step-1":
                under_the_first.append(trainer.errors("step-0", choice)[tokens])
    assert torch.cat(errors).max() < TOLERANCE < torch.cat(under_the_first).median()
    assert len(labels) >= 9
