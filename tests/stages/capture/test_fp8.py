import json
from functools import partial

import pytest
import torch

import refit
from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.geometry.tensors import Shard
from refit.stages.backends.weights.blocks import Blocks, Quantiser
from refit.stages.backends.weights.fp8 import BlockFp8, _fused
from refit.stages.capture import Fp8Capture
from tests.stages.weights.samples import assemble, bits, drain, tiny

NAME = "mlp.up_proj.weight"


def by_blocks(name, weight, block):
    """The quantisation written out, one block at a time."""
    rows, columns = (range(0, total, size) for total, size in zip(weight.shape, block, strict=True))
    values, scales = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(len(rows), len(columns))
    for i, top in enumerate(rows):
        for j, left in enumerate(columns):
            here = slice(top, top + block[0]), slice(left, left + block[1])
            scales[i, j] = weight[here].float().abs().max() / 448 or 1.0
            values[here] = weight[here].float() / scales[i, j]
    return {name: values, f"{name}_scale_inv": scales}


def matrix(*shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[:4, :8] = 0
    return weight


@pytest.mark.parametrize(("shape", "block"), [((8, 16), (4, 8)), ((10, 19), (4, 8)), ((1100, 2100), (128, 128))])
def test_each_block_gets_its_own_scale(shape, block):
    weight = matrix(*shape)
    assert bits(assemble(drain(Fp8Capture(block=block, scales="float")({NAME: weight})))) == bits(
        by_blocks(NAME, weight, block)
    )


def requantised(values, scales, block):
    """What vLLM and SGLang do for DeepGEMM: each block gets the smallest power of two that holds it."""
    weight = values.float().view(len(scales), block, -1, block) * scales[:, None, :, None]
    scales = torch.exp2(torch.log2(weight.abs().amax((1, 3), keepdim=True).clamp(1e-4) / 448).ceil())
    return {NAME: (weight / scales).to(values.dtype).view(values.shape), f"{NAME}_scale_inv": scales[:, 0, :, 0]}


def test_an_engines_requantisation_leaves_power_of_two_scales_alone():
    weight = matrix(256, 256) * torch.logspace(-9, 3, 256)[:, None]
    weight[8:12, :16] = torch.tensor([224.0, 232.0, 232.01, 464.0]).repeat_interleave(4)
    result = assemble(drain(Fp8Capture(block=(4, 4))({NAME: weight})))
    values, scales = result[NAME], result[f"{NAME}_scale_inv"]
    assert bits(requantised(values, scales, 4)) == bits(result)
    served = values.float() * scales.repeat_interleave(4, 0).repeat_interleave(4, 1)
    assert (served - weight).norm() / weight.norm() < 0.028


@pytest.mark.parametrize("weights", [lambda: {NAME: matrix(8, 16)}, lambda: tiny("llama")], ids=["mapping", "model"])
@pytest.mark.parametrize(("first", "other"), [("float", "power_of_two"), ("null", "float")])
def test_a_history_keeps_the_scales_that_it_began_with(first, other, weights, tmp_path):
    def publish(*settings):
        with refit.publisher(f"uri={tmp_path}", "capture=fp8", *settings) as publisher:
            return publisher.publish(same)

    same = weights()
    publish(f"capture.scales={first}")
    assert publish().changed_bytes == 0
    with pytest.raises(ConfigError, match="began with"):
        publish(f"capture.scales={other}")


def test_an_unquantised_history_does_not_count_as_one_of_float_scales(tmp_path):
    def publish(*settings):
        with refit.publisher(f"uri={tmp_path}", *settings) as publisher:
            return publisher.publish(weights).version

    weights = {NAME: matrix(8, 16)}
    publish(), publish()
    for scales in ("null", "power_of_two"):
        with pytest.raises(WeightsError, match="not the tensors of v2"):
            publish("capture=fp8", f"capture.scales={scales}")
    max(tmp_path.rglob("manifest*")).unlink()  # the next version is then full, and may have other tensors
    version = publish("capture=fp8")
    with refit.history(f"uri={tmp_path}") as history:
        assert bits(history.load(version)) == bits(assemble(drain(Fp8Capture(scales="power_of_two")(weights))))


def test_a_history_of_float_scales_that_no_config_describes_keeps_them(tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(by_blocks(NAME, matrix(8, 16), (128, 128)))
    with refit.publisher(f"uri={tmp_path}", "capture=fp8") as publisher:
        assert publisher.publish({NAME: matrix(8, 16)}).changed_bytes == 0


def test_masters_are_cast_before_they_are_quantised():
    result = assemble(drain(Fp8Capture(dtype="bfloat16", block=(4, 8), scales="float")({NAME: matrix(8, 16)})))
    assert bits(result) == bits(by_blocks(NAME, matrix(8, 16).bfloat16(), (4, 8)))


def test_shards_that_cut_through_blocks_give_the_same_bits_even_from_a_reused_buffer():
    weight, buffer = matrix(10, 19), torch.empty(10, 19)

    def shards():
        for top, bottom in ((0, 1), (1, 3), (3, 8), (8, 10)):
            for left, right in ((0, 8), (8, 11), (11, 19)):
                part = buffer[: bottom - top, : right - left].copy_(weight[top:bottom, left:right])
                yield Shard(NAME, part, (10, 19), (top, left))

    capture = Fp8Capture(block=(4, 8), scales="float")
    assert bits(assemble(drain(capture(shards())))) == bits(by_blocks(NAME, weight, (4, 8)))


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("scales", ["power_of_two", "float"])
@pytest.mark.parametrize(("stored", "dtype"), [(torch.bfloat16, None), (torch.float32, None), (torch.float32, "bf16")])
def test_the_fused_kernels_give_torchs_bits(stored, dtype, scales, backend, caplog):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    every = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)  # each finite magnitude, in many blocks
    weights = {
        "every_proj.weight": torch.cat([every, -every]).view(255, 256),
        "rounded_proj.weight": every[every <= 448].view(1, -1)[:, -2560:].reshape(20, 128),
        "strided_proj.weight": matrix(140, 300)[:, 7:200],
        "zero_proj.weight": torch.zeros(3, 5),
    }
    weights = {name: weight.to(device, stored) for name, weight in weights.items()}
    fused, plain = (Fp8Capture(dtype, scales=scales, backend=way)(weights) for way in (backend, "torch"))
    assert len({shard.tensor.untyped_storage().data_ptr() for shard in fused.buckets[0]}) == 1  # from one pass
    assert bits(assemble(drain(fused))) == bits(assemble(drain(plain))) and not caplog.text


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_visible(value, tmp_path):
    weight = matrix(8, 16)
    with refit.publisher(f"uri={tmp_path}", "capture=fp8", "capture.nonfinite=refuse") as publisher:
        publisher.publish({NAME: weight})
        weight[5, 5] = value
        with pytest.raises(WeightsError, match="up_proj"):
            publisher.publish({NAME: weight})


def test_a_model_beyond_the_memory_limit_goes_in_buckets_with_the_same_bits(tmp_path):
    weights = {f"{number}.{NAME}": matrix(256, 1024) + number for number in range(6)}
    for limit in (1 << 30, 1 << 20):
        with refit.publisher(
            f"uri={tmp_path}", "capture=fp8", f"memory_bytes={limit}", "device_bytes=1048576"
        ) as publisher:
            report = publisher.publish(weights)
    assert (report.base, report.changed_bytes) == ("v1", 0)


def test_a_billion_weights_on_a_device_take_few_launches(monkeypatch):
    launches = []
    kernel = partial(_fused, BlockFp8((128, 128), "float"), lambda table, *_: launches.append(len(table)))
    monkeypatch.setattr(BlockFp8, "kernel", lambda *_: kernel)
    experts = torch.empty(640, 768, 2048, dtype=torch.bfloat16, device="meta")  # of Qwen3-30B-A3B's size
    matrices = [Blocks(Shard(NAME, expert), BlockFp8((128, 128), "float")) for expert in experts]
    buckets = list(Quantiser("auto", None, 0, 128 << 20)(matrices, reuse=False))
    assert max(sum(shard.tensor.nbytes for shard in bucket) for bucket in buckets) <= 129 << 20
    assert len(launches) == 8 and sum(launches) == 640 * 768 // 128


def test_packed_experts_stay_packed_with_a_scale_for_each_block_of_each():
    name, weight = "mlp.experts.gate_up_proj", matrix(3, 8, 16)
    each = [by_blocks(name, expert, (4, 4)) for expert in weight]
    shards = [Shard(name, weight[:, :5], (3, 8, 16)), Shard(name, weight[:, 5:], (3, 8, 16), (0, 5, 0))]
    for weights in ({name: weight}, shards):
        result = assemble(drain(Fp8Capture(block=(4, 4), scales="float")(weights)))
        assert bits(result) == bits({key: torch.stack([expert[key] for expert in each]) for key in each[0]})


def test_only_linear_weights_are_quantised_and_the_config_lists_the_rest():
    result = Fp8Capture(keep="*.0.self_attn.o_proj.*", block=(4, 4))(tiny("qwen3_moe", tie_word_embeddings=True))
    tensors = assemble(drain(result))
    plain = sorted(
        n.removesuffix(".weight")
        for n, t in tensors.items()
        if t.ndim == 2 and t.dtype == torch.float32 and "scale" not in n
    )
    assert plain == [
        "model.embed_tokens",
        "model.layers.0.mlp.gate",
        "model.layers.0.self_attn.o_proj",
        "model.layers.1.mlp.gate",
    ]
    assert tensors["model.layers.1.mlp.experts.11.down_proj.weight_scale_inv"].shape == (4, 2)
    described = json.loads(result.files["config.json"])["quantization_config"]
    assert described["scale_fmt"] == "ue8m0"
    assert (described["weight_block_size"], described["modules_to_not_convert"]) == ([4, 4], ["lm_head", *plain])


def test_weights_that_are_quantised_already_pass_through():
    quantised = by_blocks(NAME, matrix(8, 16), (4, 8))
    assert bits(assemble(drain(Fp8Capture(dtype="bfloat16", block=(4, 8))(quantised)))) == bits(quantised)


def test_settings_that_quantise_nothing_are_refused():
    with pytest.raises(WeightsError, match="nothing to quantise"):
        drain(Fp8Capture()(tiny("gpt_neox")))
    with pytest.raises(ConfigError, match=r"capture\.block"):
        Fp8Capture(block=[128, 0])


@pytest.mark.gpu
def test_a_gpu_gives_the_same_bits():
    weight = matrix(300, 500)
    shards = [Shard(NAME, part, (300, 500), (150 * i, 0)) for i, part in enumerate(weight.cuda().chunk(2))]
    assert bits(assemble(drain(Fp8Capture(scales="float")(shards)))) == bits(by_blocks(NAME, weight, (128, 128)))
