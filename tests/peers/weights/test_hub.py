import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import refit
from refit.stages.capture import Capture
from tests.stages.weights.samples import logits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_hub_id_is_a_seed_for_the_model_loaded_from_it(tmp_path):
    AutoTokenizer.from_pretrained(MODEL)  # as a trainer does; only this brings its files into the hub cache
    trainer, generator = (AutoModelForCausalLM.from_pretrained(MODEL) for _ in range(2))
    trainer.model.norm.weight.detach()[:8] += 1
    with refit.publisher(f"uri={tmp_path}", f"seed={MODEL}") as publisher:
        report = publisher.publish(trainer)
    assert (report.version, report.changed_bytes) == ("v1", 16)
    with refit.subscriber(generator, f"uri={tmp_path}") as subscriber:
        subscriber.sync()
    assert torch.equal(logits(generator), logits(trainer))
    assert {"config.json", "tokenizer.json", "tokenizer_config.json"} <= set(Capture()(trainer).files)
