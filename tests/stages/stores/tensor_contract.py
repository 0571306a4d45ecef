"""What the tensor API does on every store. Subclass in a test module, and give a `store` fixture."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from refit.pipeline.errors import ConfigError, ConflictError, IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.tensors import DTYPES
from refit.stages.backends.stores.tensors import TensorStore


def bits(tensor):
    return (tensor.dtype, tuple(tensor.shape), tensor.reshape(-1).clone().view(torch.uint8).tolist())


def random_bits(dtype, shape):
    top = 2 if dtype == torch.bool else 256
    raw = torch.randint(top, (math.prod(shape) * dtype.itemsize,), generator=torch.Generator().manual_seed(0))
    return raw.to(torch.uint8).view(dtype).reshape(shape) if raw.numel() else torch.empty(shape, dtype=dtype)


class TensorContract:
    @pytest.fixture
    def tensors(self, store):
        return TensorStore(store)

    def test_every_dtype_and_shape_is_put_got_and_removed_exactly(self, tensors):
        for name, dtype in DTYPES.items():
            for shape in [(), (0,), (3, 0), (1,), (7,), (2, 3, 4)]:
                if name == "F4" and not shape:  # safetensors counts its half bytes along the last dimension
                    continue
                key, tensor = f"{name}/{shape}", random_bits(dtype, shape)
                tensors.put(key, tensor)
                assert bits(tensors.get(key)) == bits(tensor), key
                tensors.remove(key, force=True)
                with pytest.raises(MissingError, match=name):
                    tensors.get(key)

    def test_a_view_of_a_parameter_is_stored_by_value(self, tensors):
        tensors.put("view", torch.nn.Parameter(torch.arange(6.0).reshape(2, 3)).t()[1:])
        assert tensors.get("view").tolist() == [[1, 4], [2, 5]]

    def test_other_values_need_the_key_removed_first(self, tensors):
        tensors.put("w", torch.ones(2))
        tensors.remove("w")
        tensors.put("w", torch.zeros(2))
        with pytest.raises(ConflictError, match="/w"):
            tensors.put("w", torch.ones(2))
        assert tensors.get("w").tolist() == [0, 0]

    def test_a_saved_file_is_named_after_the_key_and_loads_under_any_key(self, tensors, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        tensor = random_bits(torch.bfloat16, (3, 5))
        tensors.put("layer.0.weight", tensor)
        tensors.save("layer.0.weight")
        assert bits(load_file("layer.0.weight.safetensors")["layer.0.weight"]) == bits(tensor)
        file = tensors.save("layer.0.weight", tmp_path / "a folder" / "é.safetensors")
        tensors.remove("layer.0.weight", force=True)
        assert (tensors.load(file), tensors.load(file, "other")) == ("layer.0.weight", "other")
        assert bits(tensors.get("layer.0.weight")) == bits(tensors.get("other")) == bits(tensor)

    def test_one_of_a_file_s_several_tensors_must_be_picked(self, tensors, tmp_path):
        save_file({"a": torch.ones(1), "b": torch.zeros(1)}, file := tmp_path / "two.safetensors")
        with pytest.raises(ConfigError, match="'a'; 'b'"):
            tensors.load(file)
        tensors.load(file, "a")
        tensors.load(file, "c", name="b")
        assert (tensors.get("a").item(), tensors.get("c").item()) == (1, 0)

    def test_a_missing_key_or_file_is_named(self, tensors, tmp_path):
        for call in (tensors.get, tensors.remove, lambda key: tensors.save(key, tmp_path / "out")):
            with pytest.raises(MissingError, match="absent"):
                call("absent")
        with pytest.raises(MissingError, match=r"absent\.safetensors"):
            tensors.load(tmp_path / "absent.safetensors")
        assert not (tmp_path / "out").exists()

    def test_what_is_not_a_tensor_is_refused_by_name(self, tensors, store, tmp_path):
        store.put("text", [b"not a tensor"])
        (tmp_path / "text.safetensors").write_text("not a tensor")
        for call in (lambda: tensors.get("text"), lambda: tensors.load(tmp_path / "text.safetensors")):
            with pytest.raises(IntegrityError, match="text"):
                call()
        for value in ([1.0], torch.ones(1, device="meta"), torch.ones(1, dtype=torch.complex128)):
            with pytest.raises(WeightsError, match="odd"):
                tensors.put("odd", value)
