import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import refit
from refit.pipeline.cli.main import main
from refit.pipeline.geometry.tensors import DTYPES
from refit.stages.backends.weights.headers import decode_header, encode_header
from refit.stages.engines.folder import FolderEngine
from tests.faults import Faults
from tests.pipeline.cli.commands import CONFIG, GRAPHS, bits, fails, flip, held, ok, publish, save, tree, weights


@pytest.fixture
def uri(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "models" / "my model=é,1"


@pytest.fixture
def pull(uri, out):
    """Gives the bytes that it read from the store."""

    def pull(*overrides):
        with Faults(uri) as faults:
            ok("pull", f"uri={uri}", f"out={out}", *faults.overrides, *overrides)
        return faults.bytes_read

    return pull


def test_the_config_can_be_pulled_without_the_weights_and_the_weights_added_later(uri, out, pull, tmp_path):
    with refit.publisher(f"uri={uri}") as publisher:
        publisher.publish(save(tmp_path / "step", 1))
    without = pull("weights=false")
    assert (out / "config.json").read_bytes() == (tmp_path / "step/config.json").read_bytes()
    assert not list(out.glob("*.safetensors")) and without < pull() / 2 and held(out) == 1
    assert "holds weights" in fails("pull", f"uri={uri}", f"out={out}", "weights=false")


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("graph", GRAPHS)
def test_published_checkpoints_come_back_exact_in_any_order(tmp_path, uri, out, pull, graph):
    said = [
        ok("publish", f"uri={uri}", f"graph={graph}", f"checkpoint={save(tmp_path / 'saved', step)}", *named)
        for step, named in [(1, []), (2, ["version=1.10"])]
    ]
    assert "v1: whole" in said[0]
    assert ("1.10: whole" if graph == "full" else "1.10: 0.15% changed since v1") in said[1]
    pull()
    assert (held(out), (out / "config.json").read_bytes()) == (2, CONFIG)
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "refit.version": "1.10"}
    pull("version=v1")
    assert held(out) == 1
    assert os.listdir(out.parent) == [out.name]


def test_a_tied_model_loads_with_equal_logits_through_s3(moto_uri, out):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)).eval()
    with refit.publisher(f"uri={moto_uri}") as publisher:
        publisher.publish(model)
    ok("pull", f"uri={moto_uri}", f"out={out}")
    loaded, tokens = AutoModelForCausalLM.from_pretrained(out), torch.arange(8)[None]
    assert "lm_head.weight" not in load_file(out / "model.safetensors")
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_every_dtype_is_exact_and_ties_are_written_out_where_no_config_restores_them(uri, out, pull):
    noise = torch.arange(48, dtype=torch.uint8)
    tensors = {name: (noise % 2 if name == "BOOL" else noise.clone()).view(own) for name, own in DTYPES.items()}
    tensors |= {"odd": noise[:3].clone(), "alias": tensors["F32"]}
    with refit.publisher(f"uri={uri}") as publisher:
        for _ in range(2):
            tensors["F32"] += 1
            publisher.publish(tensors)
            pull()
            assert bits(load_file(out / "model.safetensors")) == bits(tensors)


def test_a_restart_fetches_only_the_rest_and_rewrites_nothing_that_is_current(uri, out, pull):
    publish(uri, [1, 2, 3])
    whole, rest = pull("version=v1"), pull()
    file = (out / "model.safetensors").stat().st_ino
    assert max(rest, pull()) < whole / 10
    assert (held(out), (out / "model.safetensors").stat().st_ino) == (3, file)


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 9000), lambda path: os.truncate(path, 0)])
def test_a_damaged_folder_is_repaired(uri, out, pull, damage):
    publish(uri, [1])
    pull()
    damage(out / "model.safetensors")
    pull()
    assert held(out) == 1
    assert not (out / "replaced-by-refit").exists()


def test_weights_that_the_user_saved_again_with_our_metadata_are_kept(uri, out, pull):
    publish(uri, [1])
    pull()
    entries, metadata = decode_header(header := (out / "model.safetensors").read_bytes()[:4096])
    edited = encode_header(entries, metadata) + bytes(max(entry.end for entry in entries.values()))
    assert edited[8:60] == header[8:60]
    (out / "model.safetensors").write_bytes(edited)
    pull()
    assert held(out) == 1
    assert (out / "replaced-by-refit/model.safetensors.1").read_bytes() == edited


def test_weights_that_a_reader_has_mapped_never_change(uri, out):
    publish(uri, range(1, 5))
    with refit.subscriber(FolderEngine(out), f"uri={uri}") as subscriber:
        subscriber.sync("v1")
        with (out / "model.safetensors").open("rb") as file:
            before = file.read()
            for version in ("v2", "v3", "v4"):
                subscriber.sync(version)
            file.seek(0)
            assert file.read() == before
    assert held(out) == 4


def test_a_failed_pull_changes_nothing(tmp_path, uri, out, pull):
    assert "Nothing is published" in fails("pull", f"uri={uri}", f"out={out}")
    for step in (1, 2):
        ok("publish", f"uri={uri}", f"checkpoint={save(tmp_path / 'saved', step, tokenizer=b'[%d]' % step)}")
    assert "'v9'" in fails("pull", f"uri={uri}", f"out={out}", "version=v9", "timeout_s=0.2")
    flip(max(uri.rglob("tokenizer.json")))
    assert "tokenizer.json is damaged" in fails("pull", f"uri={uri}", f"out={out}")
    assert os.listdir(out.parent) == []
    pull("version=v1")
    before = tree(out)
    assert "tokenizer.json is damaged" in fails("pull", f"uri={uri}", f"out={out}")
    assert tree(out) == before


def test_only_our_own_files_are_replaced_or_removed(tmp_path, uri, out, pull):
    mine = {"notes.txt": b"mine", "adapter_model.safetensors": b"mine", "head.pt": b"mine"}
    out.mkdir(parents=True)
    for name, data in mine.items():
        (out / name).write_bytes(data)
    ok("publish", f"uri={uri}", f"checkpoint={save(tmp_path / 'a', 1, generation_config=b'{}')}")
    pull()
    (out / "config.json").write_bytes(b'{"edited": 1}')
    ok("publish", f"uri={uri}", f"checkpoint={save(tmp_path / 'b', 2, tokenizer=b'[2]')}")
    pull()
    found = {name: data for name, data in tree(out).items() if not name.startswith((".refit", "model."))}
    ours = {"config.json": CONFIG, "tokenizer.json": b"[2]", "replaced-by-refit/config.json.1": b'{"edited": 1}'}
    assert found == mine | ours


@pytest.mark.parametrize("sharded", [False, True])
def test_a_copy_of_the_base_model_is_recognised_and_kept(tmp_path, uri, out, pull, sharded):
    seed = save(tmp_path / "seed", 0)
    publish(uri, [1], f"seed={seed}")
    shutil.copytree(seed, out)
    if sharded:
        (out / "model.safetensors").unlink()
        places = {name: f"part-{name}.safetensors" for name in weights(0)}
        for name, tensor in weights(0).items():
            save_file({name: tensor}, out / places[name])
        (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    before = {f"{name}.1": data for name, data in tree(out).items() if "safetensors" in name}
    assert pull() < 10_000
    assert held(out) == 1
    assert [path.name for path in out.glob("*safetensors*")] == ["model.safetensors"]
    assert tree(out / "replaced-by-refit") == before


@pytest.mark.parametrize(("name", "words"), [("model.safetensors", "another model"), ("config.json", "of its own")])
def test_a_folder_that_is_something_else_is_refused_untouched(tmp_path, uri, out, name, words):
    ok("publish", f"uri={uri}", f"checkpoint={save(tmp_path / 'saved', 1)}")
    out.mkdir(parents=True)
    save_file({"other": torch.ones(3)}, out / name)
    before = tree(out)
    assert words in fails("pull", f"uri={uri}", f"out={out}")
    assert tree(out) == before


def test_following_waits_rides_out_a_failure_keeps_the_folder_whole_and_stops_on_sigterm(uri, out):
    rule = "+store.schemes.file.fail=[{method:read_into,skip:2,times:3}]"
    command = [sys.executable, "-m", "refit.pipeline.cli", "pull", f"uri={uri}", f"out={out}", "follow=true"]
    follower = subprocess.Popen([*command, *Faults.overrides, rule], stderr=subprocess.PIPE, text=True)
    try:
        with refit.publisher(f"uri={uri}") as publisher, ThreadPoolExecutor(1) as pool:
            publisher.publish(weights(1))
            until(out.exists)
            assert "Another `refit pull`" in fails("pull", f"uri={uri}", f"out={out}")
            seen = set()
            for steps in (range(2, 10), range(10, 20), range(20, 30)):
                published = pool.map(lambda step: publisher.publish(weights(step)), steps)
                until(lambda: seen.add(held(out)) or steps[-1] in seen)  # noqa: B023
                assert len(list(published)) == len(steps)
        follower.send_signal(signal.SIGTERM)
        assert "injected fault" in follower.communicate(timeout=120)[1]
        assert follower.returncode == 0
    finally:
        follower.kill()
        follower.wait()


def test_a_tie_that_no_loader_would_make_again_is_written_out(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text('{"tie_word_embeddings": true}')
    layer, embedding = torch.ones(2), torch.zeros(2)
    with refit.publisher(f"uri={tmp_path / 'run'}", f"capture.files={tmp_path / 'files'}") as publisher:
        publisher.publish(
            {"embed.weight": embedding, "layers.0.w": layer, "layers.1.w": layer, "lm_head.weight": embedding}
        )
    assert main(["pull", f"uri={tmp_path / 'run'}", f"out={tmp_path / 'out'}"]) == 0
    assert sorted(load_file(tmp_path / "out/model.safetensors")) == ["embed.weight", "layers.0.w", "layers.1.w"]


@pytest.mark.parametrize("graph", GRAPHS)
def test_named_chat_templates_travel(tmp_path, uri, out, pull, graph):
    name, source = "additional_chat_templates/tool_use.jinja", save(tmp_path / "source", 1)
    (source / name).parent.mkdir()
    for text in ("with tools", "with other tools"):
        (source / name).write_text(text)
        ok("publish", f"uri={uri}", f"graph={graph}", f"checkpoint={source}")
        pull()
        assert (out / name).read_text() == text
    assert graph == "sparse_delta" or (uri / "v1" / name).read_text() == "with tools"
    ok("verify", f"uri={uri}")


@pytest.mark.parametrize("inner", ["v1", "_refit/log"])
def test_a_part_of_the_history_is_refused_as_the_folder(uri, inner):
    publish(uri, [1, 2], "graph=full")
    before = tree(uri)
    assert "a part of the history" in fails("pull", f"uri={uri}", f"out={uri / inner}")
    assert tree(uri) == before
