import json
from functools import partial

import pytest
import torch
from compressed_tensors.compressors import compress_module
from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

import refit
from refit.pipeline.errors import ConfigError, FormatError, WeightsError
from refit.pipeline.geometry.tensors import Shard
from refit.stages.backends.weights.boxes import flat_boxes
from refit.stages.backends.weights.recipes import SchemeFormat
from refit.stages.capture import Capture, Fp8Capture, QuantizedCapture
from tests.stages.weights.samples import METHODS, adapted, assemble, bits, drain, tiny

SCHEMES = ["W4A16", "NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_DYNAMIC"]
NAME = "mlp.down_proj.weight"
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}


def by_the_library(name, weight, preset, among=None):
    """A linear layer through the library's life cycle. `among` holds all the weights that share its global scale."""
    layer, scheme = torch.nn.Linear(*weight.shape[::-1], False, dtype=weight.dtype), preset_name_to_scheme(preset, [])
    layer.weight.data = weight.clone()
    initialize_module_for_quantization(layer, scheme)
    groups, shared = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1])), None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = shared = generate_gparam(*(weight if among is None else among).aminmax())
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, shared)
    layer.weight_scale.data.copy_(scale), layer.weight_zero_point.data.copy_(zero)
    compress_module(layer)
    return {name.removesuffix("weight") + key: tensor for key, tensor in layer.state_dict().items()}


def matrix(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)


def captured(weights, **settings):
    return assemble(drain(QuantizedCapture(**settings)(weights)))


def described(result):
    drain(result)
    return json.loads(result.files["config.json"])["quantization_config"]


def folder_with(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("scheme", [*SCHEMES, "W4A16_ASYM", "W8A8", "W3A16"])
def test_the_bits_are_the_librarys_however_the_matrix_is_cut(scheme):
    weight = matrix(40, 256, dtype=torch.float32)
    assert bits(captured({NAME: weight}, scheme=scheme)) == bits(by_the_library(NAME, weight, scheme))

    def cut_as_a_flat_parameter():  # through groups and packed words, and from a buffer that is used again
        for start, stop in ((0, 1029), (1029, 1031), (1031, 6003), (6003, 10240)):
            for offset, box in flat_boxes(buffer := weight.view(-1)[start:stop].clone(), start, (40, 256)):
                yield Shard(NAME, box, (40, 256), offset)
            buffer.zero_()

    expected = bits(by_the_library(NAME, weight.bfloat16(), scheme))
    assert bits(captured(cut_as_a_flat_parameter(), scheme=scheme, dtype="bfloat16")) == expected


def test_matrices_that_an_engine_joins_share_their_global_scale():
    weights = {f"mlp.{part}_proj.weight": matrix(8, 32) * size for part, size in (("gate", 1), ("up", 3))}
    expected = {}
    for name, weight in weights.items():
        expected |= by_the_library(name, weight, "NVFP4A16", torch.cat(list(weights.values())))
    assert bits(captured(iter(weights.items()), scheme="NVFP4A16")) == bits(expected)


def test_a_global_scale_is_held_while_it_fits_even_across_a_restart(tmp_path):
    weight = matrix(64, 256)

    def changed_after(outlier):
        weight[0, 0] = outlier
        with refit.publisher(f"uri={tmp_path}", "capture=quantized", "capture.scheme=NVFP4A16") as publisher:
            return publisher.publish({NAME: weight}).changed_bytes

    changed_after(0.5)
    assert changed_after(0.3) <= 9  # one group and its scale
    assert changed_after(0.6) <= 9 + 4 + weight.numel() // 16  # the scales halve, and no other value changes
    assert changed_after(0.9) <= 9


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16"])
@pytest.mark.parametrize(("dtype", "memory_bytes"), [("bfloat16", 1 << 30), ("float32", 1 << 30), ("float32", 1 << 20)])
def test_only_changed_words_of_fp4_are_quantised_again_if_memory_allows(
    scheme, dtype, memory_bytes, tmp_path, monkeypatch
):
    asked, quantise = [], SchemeFormat.__call__

    def counted(format, band, *rest):
        asked.append(band.numel())
        return quantise(format, band, *rest)

    monkeypatch.setattr(SchemeFormat, "__call__", counted)
    weight = matrix(512, 512, dtype=torch.float32)
    weight[0, 0] = 0.5
    settings = f"capture.scheme={scheme}", f"capture.dtype={dtype}", f"memory_bytes={memory_bytes}"
    everything = weight.numel()
    steps = [
        (lambda: None, everything),
        (lambda: None, 0),
        (lambda: weight[3, 30:34].fill_(0.3), 64),
        (lambda: weight[100:, 7].neg_(), 412 * 32),
        (lambda: weight[0, 0].fill_(1.0), everything if scheme == "NVFP4A16" else 32),  # its global scale halves
    ]
    with refit.publisher(f"uri={tmp_path}", "capture=quantized", *settings) as publisher:
        for number, (change, elements) in enumerate(steps):
            change(), asked.clear()
            with torch.inference_mode(number == 0):
                version = publisher.publish({NAME: weight}).version
            assert sum(asked) == (elements if memory_bytes > 5 * everything else everything)
            with refit.history(f"uri={tmp_path}") as history:
                expected = by_the_library(NAME, weight.to(getattr(torch, dtype)), scheme)
                assert bits(history.load(version)) == bits(expected)
        weight[5, 5] = torch.nan
        for _ in range(2):
            with pytest.raises(WeightsError, match="NaN"):
                publisher.publish({NAME: weight})


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16"])
def test_an_allowed_nan_gets_the_same_bits_whatever_was_published_before(scheme, tmp_path):
    weight = matrix(20, 128, dtype=torch.float32)
    spoiled = weight.clone()
    spoiled[3, 5] = torch.nan
    settings = f"uri={tmp_path}", "capture=quantized", f"capture.scheme={scheme}", "capture.nonfinite=allow"
    with refit.publisher(*settings) as publisher, refit.history(settings[0]) as history:
        for step in (weight, spoiled, weight):
            version = publisher.publish({NAME: step}).version
            assert bits(history.load(version)) == bits(captured({NAME: step}, scheme=scheme, nonfinite="allow"))


def test_stored_bounds_are_read_and_a_newer_format_is_refused(tmp_path, monkeypatch):
    def continued(stored):
        monkeypatch.setattr("refit.stages.capture.quantized._newest", lambda _: ({"refit_bounds.json": stored}, False))
        with refit.publisher(f"uri={tmp_path}", "capture=quantized", "capture.scheme=NVFP4A16") as publisher:
            publisher.publish({NAME: matrix(8, 32)})

    continued(b'{"format": 1, "bounds": {"mlp.down_proj": 0.5}}')
    with refit.history(f"uri={tmp_path}") as history:
        assert history.load("v1")[f"{NAME}_global_scale"].item() == 448 * 6 / 0.5
    with pytest.raises(FormatError, match="format 2"):
        continued(b'{"format": 2}')


@pytest.mark.parametrize("transposed", [False, True])
def test_packed_experts_become_one_matrix_for_each_projection(transposed, tmp_path):
    packed = {"mlp.experts.gate_up_proj": matrix(2, 192, 64), "mlp.experts.down_proj": matrix(2, 64, 96)}
    expected = {}
    for number in range(2):
        parts = *packed["mlp.experts.gate_up_proj"][number].chunk(2), packed["mlp.experts.down_proj"][number]
        for part, weight in zip(("gate", "up", "down"), parts, strict=True):
            expected |= by_the_library(f"mlp.experts.{number}.{part}_proj.weight", weight, "MXFP4A16")
    stored = {name: tensor.mT.contiguous() if transposed else tensor for name, tensor in packed.items()}
    shards = [
        Shard(name, tensor[:, start:stop], tuple(tensor.shape), (0, start, 0))
        for name, tensor in stored.items()
        for start, stop in ((0, 50), (50, None))
    ]
    files = folder_with(tmp_path, {"text_config": {"hidden_size": 64}})
    assert bits(captured(shards, scheme="MXFP4A16", files=files)) == bits(expected)
    with pytest.raises(WeightsError, match=r"capture\.files"):
        captured(shards, scheme="MXFP4A16")


def test_what_stays_unquantised_is_listed_in_the_config(tmp_path, caplog):
    weights = {
        NAME: matrix(8, 128),
        "mlp.up_proj.weight": matrix(8, 192),
        "attn.indexer.weights_proj.weight": matrix(8, 128),
        "0.mlp.experts.down_proj": matrix(2, 128, 128),
        "1.block_sparse_moe.input_linear.weight": matrix(2, 128, 128),
    }
    files = folder_with(tmp_path, {"model_type": "gpt_oss", "hidden_size": 128})
    plain = {"attn.indexer.weights_proj", "0.mlp.experts", "1.block_sparse_moe.experts"}
    assert plain <= set(described(Fp8Capture(files=files)(weights))["modules_to_not_convert"])
    ignored = set(described(QuantizedCapture(scheme="W4A16", files=files)(weights))["ignore"])
    assert plain | {"mlp.up_proj"} <= ignored and "mlp.down_proj" not in ignored
    assert "unquantised: 0.mlp.experts.down_proj; mlp.up_proj.weight" in caplog.text
    assert "mlp.up_proj.weight_packed" in captured(weights, scheme="W4A16", group_size=64, files=files)


@pytest.mark.parametrize("capture", [Fp8Capture, partial(QuantizedCapture, scheme="W4A16")])
def test_a_tied_head_is_listed_as_unquantised_whatever_the_source(capture, tmp_path):
    model = tiny(dtype=torch.bfloat16, tie_word_embeddings=True, **WIDE)
    model.save_pretrained(tmp_path)
    expected = described(capture()(model))
    assert "lm_head" in expected.get("ignore", expected.get("modules_to_not_convert"))
    for weights in (tmp_path, model.named_parameters()):
        assert described(capture(files=tmp_path)(weights)) == expected


def test_packed_experts_of_which_only_one_projection_fits_are_refused(tmp_path):
    packed = {"mlp.experts.gate_up_proj": matrix(2, 384, 128), "mlp.experts.down_proj": matrix(2, 128, 192)}
    settings = {"scheme": "W4A16", "files": folder_with(tmp_path, {"hidden_size": 128})}
    with pytest.raises(WeightsError, match=r"only some .* 'mlp\.experts'.*capture\.group_size"):
        captured(packed, **settings)
    assert "mlp.experts.1.down_proj.weight_packed" in captured(packed, group_size=64, **settings)
    assert packed.keys() < captured(packed | {NAME: matrix(8, 128)}, keep="*.experts.*", **settings).keys()


def test_a_partly_quantised_checkpoint_is_not_completed_with_another_group_size(tmp_path):
    result = QuantizedCapture(scheme="W4A16", group_size=32, keep="*attn*")(tiny(dtype=torch.bfloat16, **WIDE))
    tensors = assemble(drain(result))
    folder = folder_with(tmp_path, json.loads(result.files["config.json"]), tensors)
    with pytest.raises(WeightsError, match="other bits or groups"):
        captured(folder, scheme="W4A16")
    assert "model.layers.0.self_attn.q_proj.weight_packed" in captured(folder, scheme="W4A16", group_size=32)
    assert bits(captured(folder, like=folder)) == bits(tensors)


def test_merged_adapters_are_quantised():
    model = adapted(*METHODS["lora"], dtype=torch.bfloat16, **WIDE)
    merged = assemble(drain(Capture()(model)))
    assert bits(captured(model, scheme="NVFP4A16")) == bits(captured(merged, scheme="NVFP4A16"))


def test_like_follows_a_checkpoints_formats_choices_and_calibration(tmp_path):
    model = tiny(dtype=torch.bfloat16, **WIDE)
    groups = {"all": preset_name_to_scheme("NVFP4", ["Linear"]), "down": preset_name_to_scheme("W4A16", ["re:.*down_"])}
    groups["down"].format = "pack-quantized"
    config = {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "ignore": ["lm_head", "re:.*attn"],
    }
    config["config_groups"] = {name: scheme.model_dump(mode="json") for name, scheme in groups.items()}
    expected, mlp = model.state_dict(), "model.layers.0.mlp."
    joined = torch.cat([expected[f"{mlp}{part}_proj.weight"] for part in ("gate", "up")])
    for part, scheme in (("gate", "NVFP4A16"), ("up", "NVFP4A16"), ("down", "W4A16")):
        expected |= by_the_library(name := f"{mlp}{part}_proj.weight", expected.pop(name), scheme, joined)
    with pytest.raises(ConfigError, match="needs calibration"):
        captured(model, like=folder_with(tmp_path, {"quantization_config": config}))
    expected |= {f"{mlp}{part}_proj.input_global_scale": torch.tensor([3.14159]) for part in ("gate", "up")}
    like = folder_with(tmp_path, {"quantization_config": config}, expected)
    for weights in (model, like):
        assert bits(captured(weights, like=like, dtype="bfloat16")) == bits(expected)
        assert described(QuantizedCapture(like=like)(weights)) == config
    with pytest.raises(WeightsError, match="quantised already"):
        captured(like, scheme="MXFP4A16")


def test_like_follows_block_fp8_too(tmp_path):
    result = Fp8Capture(keep="*.o_proj.*", block=(64, 64), scales="float")(model := tiny(**WIDE))
    expected = assemble(drain(result))
    like = folder_with(tmp_path, json.loads(result.files["config.json"]), expected)
    assert bits(captured(model, like=like)) == bits(expected)
    assert described(QuantizedCapture(like=like)(model)) == described(result)


def test_like_gives_gpt_oss_the_format_of_its_release(tmp_path):
    model = tiny("gpt_oss", dtype=torch.bfloat16, intermediate_size=96, hidden_size=64)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    like, expected = folder_with(tmp_path / "like", {"quantization_config": config}), model.state_dict()
    shards = []
    for name in [name for name in expected if name.endswith("_proj")]:
        packed = expected.pop(name)
        each = [by_the_library("weight", expert.t().contiguous(), "MXFP4A16") for expert in packed]
        expected[f"{name}_blocks"] = torch.stack([made["weight_packed"] for made in each]).unflatten(2, (-1, 16))
        expected[f"{name}_scales"] = torch.stack([made["weight_scale"] for made in each])
        for start, stop in ((0, 1029), (1029, None)):  # through groups, as ZeRO-3 may cut them
            boxes = flat_boxes(packed.view(-1)[start:stop], start, tuple(packed.shape))
            shards += [Shard(name, box, tuple(packed.shape), offset) for offset, box in boxes]
    assert bits(captured(shards, like=like)).items() < bits(expected).items()
    result = QuantizedCapture(like=like)(model)
    assert bits(assemble(drain(result))) == bits(expected) and described(result) == config
    pulled = folder_with(tmp_path / "pulled", json.loads(result.files["config.json"]), expected)
    for weights in (model, pulled):
        assert bits(captured(weights, like=pulled)) == bits(expected)
    loaded = AutoModelForCausalLM.from_pretrained(pulled, quantization_config=Mxfp4Config(dequantize=True))
    for name, weight in model.named_parameters():
        error = (loaded.get_parameter(name).float() - weight).norm() / weight.float().norm()
        assert 0 < error < 0.15 if name.endswith("_proj") else error == 0, name


def test_a_nan_that_the_format_would_hide_is_refused():
    weight = matrix(8, 32)
    weight[3, 3] = torch.nan
    with pytest.raises(WeightsError, match=f"NaN.*{NAME}"):
        captured({NAME: weight}, scheme="MXFP4A16", nonfinite="refuse")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "either capture.scheme"),
        ({"scheme": "W4"}, "it can be .*W4A16"),
        ({"scheme": "NVFP4"}, "need calibration.*capture.like"),
        ({"scheme": "LUTB"}, "codebook"),
        ({"scheme": "MXFP4A16", "group_size": 64}, "integer schemes"),
        ({"like": {"quantization_config": {"quant_method": "gptq"}}}, "quantised with 'gptq'"),
        ({"like": {}}, "no config.json with a quantization_config"),
    ],
)
def test_what_cannot_be_made_is_refused_with_the_reason(settings, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        like = {"like": folder_with(tmp_path, settings["like"])} if "like" in settings else {}
        captured({NAME: matrix(8, 128)}, **settings | like)
