import threading
import time

import pytest
import torch
import transformers

import refit
from refit.stages.engines.batching import ContinuousBatching

PROMPT = list(range(3, 16))


def tiny(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, initializer_range=0.3, **sizes)).eval()


def batching(model):
    return model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=4,
            num_blocks=2048,
            safety_margin=0.0,
            max_batch_tokens=32,
            return_logprobs=True,
            auto_switch_to_flash=False,
        ),
        timeout=60,
    )


def finished(manager, request):
    while not (result := manager.get_result(request, timeout=60)).is_finished():
        pass
    assert result.error is None
    return result


def first_logprob(manager, prompt=PROMPT):
    return finished(manager, manager.add_request(prompt, max_new_tokens=2)).logprobs[0]


def cold(model, prompt=PROMPT):
    with torch.no_grad():
        return pytest.approx(model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item(), abs=1e-4)


@pytest.fixture
def uri(tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(tiny(1))
    return f"uri={tmp_path}"


def test_the_same_prompt_is_computed_anew_after_an_install(uri):
    with batching(tiny(0)) as manager, refit.subscriber(manager, uri) as subscriber:
        assert first_logprob(manager) == cold(tiny(0))
        subscriber.sync()
        assert first_logprob(manager) == cold(tiny(1))


def test_the_prefix_cache_can_be_kept(uri):
    with batching(tiny(0)) as manager, refit.subscriber(ContinuousBatching(manager, flush=False), uri) as subscriber:
        first_logprob(manager)
        subscriber.sync()
        assert first_logprob(manager) != cold(tiny(1))
        assert first_logprob(manager, PROMPT[::-1]) == cold(tiny(1), PROMPT[::-1])


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:1]], ids=["whole blocks", "part of a block"])
def test_a_request_in_flight_survives_and_leaves_no_old_prefix_behind(uri, prompt):
    with batching(tiny(0)) as manager, refit.subscriber(manager, uri) as subscriber:
        update = subscriber.stage()
        computing = threading.Event()

        def hold_the_first_step_until_the_pause_is_asked_for(*_):
            hook.remove()
            computing.set()
            deadline = time.monotonic() + 60
            while not manager.background_thread_status.is_pause_requested() and time.monotonic() < deadline:
                time.sleep(0.001)

        hook = manager.model.register_forward_hook(hold_the_first_step_until_the_pause_is_asked_for)
        request = manager.add_request(prompt, max_new_tokens=12)
        assert computing.wait(60)
        update.install()
        tokens = finished(manager, request).generated_tokens
        assert len(tokens) == 12
        assert first_logprob(manager, prompt + tokens) == cold(tiny(1), prompt + tokens)


def test_a_manager_that_has_not_started_takes_an_install(uri):
    model = tiny(0)
    with refit.subscriber(model.init_continuous_batching(), uri) as subscriber:
        subscriber.sync()
    assert torch.equal(model.lm_head.weight, tiny(1).lm_head.weight)
