"""Real weights through each graph and store, into a live transformers model in another process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import xxhash
from transformers import AutoModelForCausalLM

import refit
from refit.pipeline.cli.workloads import stepped
from tests.weights import GRAPHS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_generator = {}


def load():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()


@torch.no_grad()
def evidence(model):
    """Hashes of the bits, taken with nothing of ours, and the logits."""
    torch.set_num_threads(1)
    hashes = {name: xxhash.xxh3_128_hexdigest(t.view(torch.uint8).numpy()) for name, t in model.state_dict().items()}
    return hashes, model(torch.arange(100, 104)[None]).logits.float().tolist()


def generate(overrides, version):
    """In the other process. Each history starts from weights that are in none of its versions."""
    if version == "v1":
        model = _generator["model"] = _generator.get("model") or load()
        for parameter in model.parameters():
            parameter.data.neg_()
        _generator["subscriber"] = refit.subscriber(model, *overrides)
    _generator["subscriber"].sync(version)
    if version == "v3":
        _generator["subscriber"].close()
        return evidence(_generator["model"])
    return None


@pytest.fixture(scope="module")
def generator():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(scope="module")
def steps():
    """The trainer, three steps of its weights, and the evidence of the last."""
    trainer = load()
    start = {name: parameter.detach() for name, parameter in trainer.named_parameters()}
    states = [{name: t.clone() for name, t in start.items()}]
    for state, _ in zip(stepped(states[0], 2e-6, 0), range(2), strict=False):
        states.append({name: t.clone() for name, t in state.items()})
    trainer.load_state_dict(states[-1], strict=False)
    return trainer, states, evidence(trainer)


@pytest.mark.parametrize("store", ["directory", "seaweedfs"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_smollm2_arrives_with_equal_bits_and_logits(request, tmp_path, generator, steps, graph, store):
    trainer, states, expected = steps
    overrides = [f"uri={tmp_path}"]
    if store == "seaweedfs":
        uri, endpoint = map(request.getfixturevalue, ("seaweedfs_uri", "seaweedfs_endpoint"))
        overrides = [f"uri={uri}", f"store.endpoint_url={endpoint}"]
    with refit.publisher(*overrides, f"graph={graph}") as publisher:
        for state in states:
            trainer.load_state_dict(state, strict=False)
            report = publisher.publish(trainer)
            found = generator.submit(generate, overrides, report.version).result(240)
    assert found == expected
    if graph == "sparse_delta":
        assert 0.008 < report.changed_bytes / report.total_bytes < 0.013
        assert report.wire_bytes <= 0.008 * report.total_bytes


def test_an_audited_step_of_the_real_model_stores_under_50_kb(tmp_path):
    model = load()
    with refit.publisher(f"uri={tmp_path}", "graph=audit") as publisher:
        publisher.publish(model)
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 50_000
    with refit.subscriber(model, f"uri={tmp_path}") as subscriber:
        assert subscriber.check().matches
