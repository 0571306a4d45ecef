import json
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.geometry.tensors import Shard
from refit.stages.capture import Capture
from tests.stages.weights.samples import assemble, bits, drain, tiny

A, B = torch.arange(6.0).view(2, 3), torch.tensor([7, 8])
FORMS = {
    "mapping": lambda: {"a": A, "b": B},
    "parameters": lambda: OrderedDict(a=nn.Parameter(A), b=B),
    "items": lambda: {"a": A, "b": B}.items(),
    "pairs": lambda: [("a", A), ["b", B]],
    "tuple of pairs": lambda: (("a", A), ("b", B)),
    "one bucket of two": lambda: [[("a", A), ("b", B)]],
    "iterator": lambda: iter([("a", A), ("b", B)]),
    "iterator of buckets": lambda: iter([[("a", A)], [], [("b", B)]]),
    "shards": lambda: [Shard("a", A[:1], (2, 3), (0, 0)), Shard("a", A[1:], (2, 3), (1, 0)), ("b", B)],
    "a wrapper's state dict": lambda: {"module._orig_mod.a": A, "module._orig_mod.b": B, "module._extra_state": None},
    "a wrapper's iterator": lambda: iter([("_orig_mod.module.a", A), ("_orig_mod.module.b", B)]),
}


def captured(weights, **settings):
    return assemble(drain(Capture(**settings)(weights)))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_weights_gives_the_same_tensors(form):
    assert bits(captured(FORMS[form]())) == bits({"a": A, "b": B})


def test_a_module_is_read_in_place_with_its_persistent_buffers():
    module = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    module.register_buffer("cache", torch.ones(2), persistent=False)
    (bucket,) = Capture()(module).buckets
    assert {s.name: s.tensor.data_ptr() for s in bucket} == {n: t.data_ptr() for n, t in module.state_dict().items()}
    assert all(type(shard.tensor) is torch.Tensor and not shard.tensor.requires_grad for shard in bucket)


def test_a_replaced_parameter_and_a_changed_config_show_at_the_next_step():
    model, capture = tiny(), Capture()
    capture(model)
    model.resize_token_embeddings(40, mean_resizing=False)
    result = capture(model)
    assert bits(assemble(drain(result))) == bits(model)
    assert json.loads(result.files["config.json"])["vocab_size"] == 40


def test_compiled_and_checkpointed_models_have_the_bare_names():
    model = tiny()
    expected = bits(model)
    apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    for weights in (wrapped, wrapped.state_dict(), wrapped.named_parameters()):
        assert bits(captured(weights)) == expected
    assert "config.json" in Capture()(wrapped).files


def test_a_child_that_happens_to_be_called_module_keeps_its_name():
    assert set(captured(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))) == {"module.weight"}
    assert set(captured({"module.a": A, "my_orig_mod.b": B})) == {"module.a", "my_orig_mod.b"}


def test_a_module_that_writes_its_own_state_dict_is_believed():
    def rename(module, state, prefix, _):
        state[prefix + "kernel"] = state.pop(prefix + "weight").t()

    module = nn.Sequential(nn.Linear(2, 3))
    module[0].register_state_dict_post_hook(rename)
    assert bits(captured(module)) == bits(module)


@pytest.mark.parametrize("order", [list, sorted])
def test_one_copy_of_a_tied_tensor_travels_under_the_embeddings_name(order):
    model = tiny(tie_word_embeddings=True)
    state = model.state_dict()
    for weights in (model, {name: state[name] for name in order(state)}):
        result = Capture()(weights)
        assert result.ties == {"lm_head.weight": "model.embed_tokens.weight"}
        assert set(assemble(drain(result))) == set(state) - {"lm_head.weight"}


def test_a_head_that_differs_under_a_tied_config_travels_and_the_config_says_so():
    model = tiny(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)
    result = Capture()(model)
    assert bits(assemble(drain(result))) == bits(model)
    assert json.loads(result.files["config.json"])["tie_word_embeddings"] is False
    assert model.config.tie_word_embeddings


def test_sharing_an_address_is_not_enough_for_a_tie():
    square = torch.arange(4.0).view(2, 2)
    views = {"a": square, "t": square.t(), "row": square[:1], "int": square.view(torch.int32)}
    assert Capture()(views | {"e": torch.empty(0), "f": torch.empty(0)}).ties == {}


def test_a_tied_name_travels_itself_when_the_other_is_excluded():
    assert set(captured(tiny(tie_word_embeddings=True), include="*head*")) == {"lm_head.weight"}


def test_a_reused_buffer_is_not_a_tie():
    def reusing(buffer):
        for value, name in enumerate("abc"):
            yield name, buffer.fill_(value)

    result = Capture()(reusing(torch.zeros(1)))
    assert {name: t.item() for name, t in assemble(drain(result)).items()} == {"a": 0, "b": 1, "c": 2}
    assert not result.ties


def test_a_repeated_name_is_passed_on():
    result = Capture()([("left", A), ("left", A)])
    assert [shard.name for shard in drain(result)] == ["left", "left"]
    assert not result.ties


@pytest.mark.parametrize("dtype", ["bfloat16", "bf16", "torch.bfloat16", torch.bfloat16])
def test_a_cast_spares_named_exceptions_integers_fp8_and_its_scales(dtype):
    exact = {"router.bias": torch.tensor([1 + 2**-20]), "steps": B, "q.weight": A.to(torch.float8_e4m3fn)}
    exact |= {name: torch.tensor([0.1]) for name in ("q.weight_scale_inv", "gate.e_score_correction_bias")}
    assert bits(captured({"w": A} | exact, dtype=dtype, keep=["*.bias"])) == bits({"w": A.bfloat16()} | exact)


def test_patterns_match_whole_names():
    names = set(captured(tiny(), include=["*.layers.1.*", "norm"], exclude="*_proj.weight"))
    assert names == {"model.layers.1.input_layernorm.weight", "model.layers.1.post_attention_layernorm.weight"}


def test_files_come_from_a_named_folder_and_state_the_cast(tmp_path):
    (tmp_path / "config.json").write_text('{"torch_dtype": "float32", "text": {"model_type": "x", "dtype": "float32"}}')
    (tmp_path / "tokenizer.json").write_text("{}")
    files = Capture(dtype="float16", files=tmp_path)({"a": A}).files
    text = {"model_type": "x", "dtype": "float16"}
    assert json.loads(files["config.json"]) == {"torch_dtype": "float16", "dtype": "float16", "text": text}
    assert files["tokenizer.json"] == b"{}"


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (A, "Cannot publish a Tensor"),
        (None, "Cannot publish a NoneType"),
        (nn.Linear(2, 2).parameters(), "named_parameters"),
        ({"a": A.numpy()}, "'a' is a ndarray"),
        ({"a": {"b": A}}, "'a' is a dict"),
        ({3: A}, "must be a string"),
        ({"a": A.to("meta")}, "'a' is on the meta device"),
        ({"a": A.to_sparse()}, "'a' is sparse"),
        ({"a": A, "head.weight": torch.empty(0)}, "'head.weight' is an empty placeholder"),
        (nn.LazyLinear(3), "'weight' is not initialised"),
    ],
)
def test_what_is_not_weights_is_refused_by_name(weights, message):
    with pytest.raises(WeightsError, match=message):
        captured(weights)


@pytest.mark.parametrize("setting", [{"exclude": "odd"}, {"include": "weight"}])
@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: list(model.state_dict().items()),
        lambda model: iter(model.state_dict().items()),
        lambda model: [Shard(*pair) for pair in model.state_dict().items()],
    ],
)
def test_a_tensor_that_is_left_out_is_never_looked_at(form, setting):
    model = nn.Linear(2, 2, bias=False)
    model.register_buffer("odd", A.to("meta"))
    assert [shard.name for shard in drain(Capture(**setting)(form(model)))] == ["weight"]


def test_settings_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="capture=fp8"):
        Capture(dtype="float8_e4m3fn")
    with pytest.raises(ConfigError, match=r"capture\.keep"):
        Capture(keep=[1])
    with pytest.raises(ConfigError, match=r"capture\.files"):
        captured({"a": A}, files=tmp_path)
    with pytest.raises(WeightsError, match="leave no tensor"):
        captured({"layer.a": A}, include="a")
