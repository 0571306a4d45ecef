import json
import sys
from pathlib import Path

import psutil
import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import save_file

from refit.pipeline.errors import ConfigError, IntegrityError, WeightsError
from refit.stages.capture import Capture
from tests.stages.weights.samples import assemble, bits, drain

TENSORS = {"é.weight": torch.arange(6.0).view(2, 3).bfloat16(), "b": torch.tensor(3), "c": torch.ones(5, dtype=bool)}
FILES = {"config.json": '{\n  "model_type": "modèle"\n}\n'.encode(), "tokenizer.json": b"{}", "merges.txt": b"a b\n"}
INDEX, SECOND = "model.safetensors.index.json", "model-00002-of-00003.safetensors"


def save(folder, layout="one file"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in (
        FILES | {"trainer_state.json": b"{}", "training_args.bin": b"x", "._model.safetensors": b"x"}
    ).items():
        (folder / name).write_bytes(data)
    stem, suffix, dump = (
        ("pytorch_model", "bin", torch.save) if "bin" in layout else ("model", "safetensors", save_file)
    )
    if "shards" in layout:
        places = {name: f"{stem}-{i + 1:05}-of-00003.{suffix}" for i, name in enumerate(TENSORS)}
        for name, file in places.items():
            dump({name: TENSORS[name]}, folder / file)
        if "indexed" in layout:
            text = json.dumps({"weight_map": places}, indent=2, ensure_ascii=False)
            (folder / f"{stem}.{suffix}.index.json").write_text(text, encoding="utf-8")
    elif layout == "old bin":
        torch.save(TENSORS, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    elif layout == "training loop":
        torch.save({"model": TENSORS, "step": 3}, folder / "last.pt")
    else:
        dump(TENSORS, folder / f"{stem}.{suffix}")
    return folder


def read(source):
    result = Capture()(source)
    return bits(assemble(drain(result))), dict(result.files)


@pytest.mark.parametrize(
    "layout",
    ["one file", "shards", "indexed shards", "bin", "bin shards", "indexed bin shards", "old bin", "training loop"],
)
def test_every_layout_gives_the_tensors_the_config_and_the_tokenizer(layout, tmp_path):
    assert read(save(tmp_path, layout)) == (bits(TENSORS), FILES)


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda path: f"{path}/",
        lambda path: f"file://{path}",
        Path.as_uri,
        lambda path: f"~/{path.name}",
        lambda path: path.name,
        lambda path: path / INDEX,
        lambda path: path / SECOND,
    ],
)
def test_a_path_is_taken_as_typed(spell, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert read(spell(save(tmp_path / "lr=1e-6, café [2] #1 100%", "indexed shards"))) == (bits(TENSORS), FILES)


def test_a_hub_cache_of_links_is_read_from_its_snapshot_or_its_root(tmp_path):
    snapshot = save(tmp_path / "snapshots" / "abc", "indexed shards")
    for folder in ("blobs", "refs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "refs" / "main").write_text("abc")
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert read(snapshot) == read(tmp_path) == read(snapshot / INDEX) == (bits(TENSORS), FILES)
    (snapshot / SECOND).resolve().unlink()
    with pytest.raises(IntegrityError, match=f"{SECOND} is a link to"):
        read(snapshot)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_json_as_editors_save_it_gives_the_same_result_and_loads_again(encoding, line_end, tmp_path):
    for path in save(tmp_path, "indexed shards").glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", line_end).replace("  ", "\t").encode(encoding))
    tensors, files = read(tmp_path)
    assert tensors == bits(TENSORS)
    assert json.loads(files["config.json"].decode("utf-8")) == {"model_type": "modèle"}


def test_only_the_models_own_files_are_published(tmp_path):
    needed = {
        "config.json": '{"auto_map": {"AutoModel": "modeling_x.X", "AutoConfig": "owner/other--elsewhere.C"}}',
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization_x.T", null]}}',
        "modeling_x.py": "from .layers import Block\nfrom . import rotary, norms",
        "processor_config.json": '{"vision": {"auto_map": {"AutoImageProcessor": "image-x.P"}}}',
        "image-x.py": "\ufefffrom . import (\n    resize,\n)",
        "resize.py": "",
        "layers.py": "from .modeling_x import X",
        "rotary.py": "",
        "norms.py": "",
        "tokenization_x.py": 'VOCAB = {"vocab_file": "ice_text.model"}',
        "ice_text.model": "",
        "generation_config.json": "{}",
    }
    others = ["wandb_config.json", "params.json", "tokenizer_train.py", "train.py", "reward.model", "vocab.log"]
    for name, text in (needed | dict.fromkeys(others, '{"key": "secret"}')).items():
        (tmp_path / name).write_text(text)
    save_file(TENSORS, tmp_path / "model.safetensors")
    assert read(tmp_path)[1].keys() == needed.keys()


@pytest.mark.parametrize(("config", "published"), [('{"password": "x"}', False), ('{"model_type": "llama"}', True)])
@pytest.mark.parametrize("file", ["model.pt", "pytorch_model.bin", "model.safetensors"])
def test_a_config_beside_the_weights_is_published_only_if_it_describes_a_model(file, config, published, tmp_path):
    (save_file if file.endswith("safetensors") else torch.save)(TENSORS, tmp_path / file)
    (tmp_path / "config.json").write_text(config)
    for source in (tmp_path, tmp_path / file):
        assert ("config.json" in read(source)[1]) == published
    assert "config.json" in Capture(files=tmp_path)(tmp_path).files


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("diffusion_pytorch_model.safetensors", '{"_class_name": "UNet2DModel", "_diffusers_version": "0.30.0"}'),
        ("model.safetensors", '{"architecture": "resnet18", "pretrained_cfg": {}}'),
        ("model.safetensors", '{"d_model": 8, "n_layer": 1, "ssm_cfg": {}}'),
        ("model.safetensors", '{"type": "act", "n_obs_steps": 1, "input_features": {}}'),
    ],
    ids=["diffusers", "timm", "mamba", "lerobot"],
)
def test_the_configs_of_other_libraries_of_models_are_published(file, config, tmp_path):
    save_file(TENSORS, tmp_path / file)
    (tmp_path / "config.json").write_text(config)
    assert read(tmp_path)[1] == {"config.json": config.encode()}


def test_the_config_that_the_hubs_mixin_saves_is_published_without_its_card(tmp_path):
    class Policy(torch.nn.Module, PyTorchModelHubMixin):
        def __init__(self, actions: int):
            super().__init__()
            self.head = torch.nn.Linear(2, actions)

    Policy(actions=3).save_pretrained(tmp_path)
    assert {name: json.loads(data) for name, data in read(tmp_path)[1].items()} == {"config.json": {"actions": 3}}
    (tmp_path / "README.md").write_text("Our project")
    assert not read(tmp_path)[1]


@pytest.mark.parametrize(("params", "published"), [('{"api_key": "x"}', False), ('{"dim": 8, "n_layers": 1}', True)])
def test_params_beside_a_tokenizer_are_published_only_if_they_describe_a_model(params, published, tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.model").write_text("")
    (tmp_path / "params.json").write_text(params)
    assert ("params.json" in read(tmp_path)[1]) == published


def test_a_file_past_the_limit_is_refused_by_its_size(tmp_path):
    with (save(tmp_path) / "tokenizer.model").open("wb") as file:
        file.truncate(1 << 40)  # sparse, and far more than could be read
    with pytest.raises(WeightsError, match=r"tokenizer\.model has 1,099,511,627,776 bytes"):
        read(tmp_path)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
DAMAGE = {
    "lfs": ("one file", "model.safetensors", lambda _: LFS, "model.safetensors is a Git LFS pointer"),
    "lfs bin": ("bin", "pytorch_model.bin", lambda _: LFS, "Git LFS pointer"),
    "lfs tokenizer": ("one file", "tokenizer.json", lambda _: LFS, "tokenizer.json is a Git LFS pointer"),
    "cut data": ("indexed shards", SECOND, lambda data: data[:-1], f"{SECOND} is cut off"),
    "cut header": ("one file", "model.safetensors", lambda data: data[:20], "cut off"),
    "cut length": ("one file", "model.safetensors", lambda data: data[:3], "cut off"),
    "empty": ("one file", "model.safetensors", lambda _: b"", "cut off"),
    "cut bin": ("bin", "pytorch_model.bin", lambda data: data[:-30], "cut off"),
    "web page": ("one file", "model.safetensors", lambda _: b"<html>404 Not Found</html>", "not a safetensors file"),
    "missing": ("indexed shards", SECOND, None, f"missing 1 of its 3 shards: {SECOND}"),
    "missing, no index": ("shards", SECOND, None, f"missing 1 of its 3 shards: {SECOND}"),
    "cut index": ("indexed shards", INDEX, lambda data: data[:-9], "index.json is not valid JSON"),
    "other index": ("indexed shards", INDEX, lambda data: data.replace(b'"b"', b'"z"'), "not there: 'z'"),
    "two entries": ("indexed shards", INDEX, lambda data: data.replace(b'"c"', b'"b"'), "gives 'b' twice"),
    "escape": ("indexed shards", INDEX, lambda data: data.replace(b'"model-', b'"../model-'), "outside"),
    "code page": ("one file", "config.json", lambda data: data.decode().encode("cp1252"), "Save it as UTF-8"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_for_what_it_is(damage, tmp_path):
    layout, name, spoil, message = DAMAGE[damage]
    path = save(tmp_path, layout) / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(IntegrityError, match=message):
        read(tmp_path)


def test_a_tensor_in_two_files_with_no_index_is_refused(tmp_path):
    for name in ("step1", "step2"):
        save_file(TENSORS, tmp_path / f"{name}.safetensors")
    with pytest.raises(IntegrityError, match=r"both .*step1\.safetensors and step2"):
        read(tmp_path)


def test_a_pickle_of_more_than_tensors_is_not_loaded(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pytorch_model.bin")
    with pytest.raises(IntegrityError, match="could run code"):
        read(tmp_path)


def test_a_place_with_no_weights_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for source, message in (
        ("runs", "has no weights"),
        ("runs/7", "does not exist"),
        ("", "not exist"),
        ("s3://b/k", "URL"),
    ):
        with pytest.raises(ConfigError, match=message):
            read(source)
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file(TENSORS, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ConfigError, match="only a PEFT adapter"):
        read(tmp_path)


def test_a_hub_id_without_the_hubs_client_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ConfigError, match=r"needs huggingface_hub.*pip install"):
        read("owner/model")


@pytest.mark.parametrize(("change", "tied"), [(0, True), (1, False)])
def test_a_head_saved_beside_its_embedding_is_a_tie_only_if_they_are_equal(change, tied, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "tie_word_embeddings": true}')
    save_file(
        {"lm_head.weight": torch.eye(3) + change, "model.embed_tokens.weight": torch.eye(3)},
        tmp_path / "model.safetensors",
    )
    result = Capture()(tmp_path)
    assert result.ties == ({"lm_head.weight": "model.embed_tokens.weight"} if tied else {})
    assert json.loads(result.files["config.json"])["tie_word_embeddings"] is tied


@pytest.mark.parametrize(("name", "dump"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_tensors_are_mapped_from_the_file_and_not_read(name, dump, tmp_path):
    dump({"large": torch.ones(8 << 20), "small": torch.ones(4)}, tmp_path / name)
    result = Capture()(tmp_path)
    maps = [m for m in psutil.Process().memory_maps() if m.path == str(tmp_path / name)]
    assert sum(m.size for m in maps) >= 32 << 20
    assert sum(m.rss for m in maps) <= 8 << 20
    assert assemble(drain(result))["large"].sum() == 8 << 20
