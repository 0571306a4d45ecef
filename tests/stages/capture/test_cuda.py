"""Trainers' weights as they are held on a GPU: sharded masters, adapters, and what is quantised on the way."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

import refit
from refit.pipeline.memory.fused import trial
from tests.stages.weights.samples import METHODS, TOKENS, adapted, bits, tiny

pytestmark = pytest.mark.gpu
BASES = ["diff.base=host", "diff.base=device"]


@pytest.fixture(autouse=True)
def triton_never_gives_way():
    yield
    assert not trial._failed


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{tmp_path / 'group'}", rank=0, world_size=1)
    yield init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("offload", [OffloadPolicy, CPUOffloadPolicy])
@pytest.mark.parametrize("base", BASES)
def test_real_steps_under_fsdp2_reach_a_generator_while_training_goes_on(tmp_path, mesh, base, offload):
    trainer, generator = tiny("qwen3").cuda().train(), tiny("qwen3", 1, torch.bfloat16).cuda()
    for module in (*trainer.model.layers, trainer):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16), offload_policy=offload())
    optimizer, uri = torch.optim.AdamW(trainer.parameters(), lr=2e-6), f"uri={tmp_path / 'run'}"
    with (
        refit.publisher(uri, base, "capture.dtype=bfloat16") as publisher,
        refit.subscriber(generator, uri) as subscriber,
    ):
        for _ in range(4):
            expected = bits({name: master.to_local().bfloat16() for name, master in trainer.named_parameters()})
            published = publisher.publish_async(trainer)
            trainer(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            report = published.result(60)
            subscriber.sync()
            assert bits(generator) == expected
    assert 0 < report.changed_bytes < report.total_bytes / 8


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("method", METHODS)
def test_adapters_are_merged_as_peft_merges_them(tmp_path, method, base):
    trainer = adapted(*METHODS[method], torch.bfloat16).cuda()
    generator = tiny(METHODS[method][0], 1, torch.bfloat16).cuda()
    with refit.publisher(f"uri={tmp_path}", base) as publisher:
        publisher.publish(trainer)
        for parameter in filter(lambda parameter: parameter.requires_grad, trainer.parameters()):
            parameter.data *= 1.01
        assert publisher.publish(trainer).changed_bytes
    with refit.subscriber(generator, f"uri={tmp_path}") as subscriber:
        subscriber.sync()
    assert bits(generator) == bits(trainer.merge_and_unload())


SCHEMES = ["W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_DYNAMIC"]
CAPTURES = [f"capture=fp8 capture.scales={scales}" for scales in ("power_of_two", "float")]
CAPTURES += [f"capture=quantized capture.scheme={scheme}" for scheme in SCHEMES]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_gpu_quantises_to_the_bits_that_a_cpu_does(tmp_path, capture, dtype):
    """With little `device_bytes` the matrices pass one at a time, and with much they are all held at once."""
    places = {"cpu": [], "cuda": [], "cuda:0": ["diff.base=device", "device_bytes=262144"]}
    found = []
    for number, (device, overrides) in enumerate(places.items()):
        random, uri = torch.Generator().manual_seed(0), f"uri={tmp_path / str(number)}"
        weights = {f"mlp.{name}_proj.weight": torch.randn(384, 512, generator=random) / 50 for name in ("up", "down")}
        with refit.publisher(uri, *capture.split(), *overrides) as publisher:
            for _ in range(2):
                weights = {name: w + 1e-5 * torch.randn(w.shape, generator=random) for name, w in weights.items()}
                publisher.publish({name: weight.to(device, dtype) for name, weight in weights.items()})
        with refit.history(uri) as history:
            found.append(bits(history.load("v2")))
    assert [name for on_gpu in found[1:] for name in found[0] if on_gpu[name] != found[0][name]] == []
