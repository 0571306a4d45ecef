import pytest
import torch
from safetensors.torch import save_file

import refit
from refit.pipeline.errors import InstallError, WeightsError
from refit.stages.engines.servers.rank import ServedEngine
from tests.stages.engines.toy_server import Host, Model, repack, weights


@pytest.fixture
def run(tmp_path):
    """Publishes, and installs into one subscriber."""
    uri, subscribers = f"uri={tmp_path / 'run'}", {}

    def step(engine, tensors, *overrides):
        publisher.publish(tensors)
        if engine not in subscribers:
            subscribers[engine] = refit.subscriber(engine, uri, *overrides)
        subscribers[engine].sync()

    with refit.publisher(uri) as publisher:
        yield step
    for subscriber in subscribers.values():
        subscriber.close()


def test_a_plain_copy_is_written_in_place_with_no_reload(run, tmp_path):
    host = Host(tmp_path, weights(0))
    engine = ServedEngine(host)
    for seed in (1, 2):
        run(engine, weights(seed))
        assert host.holds(weights(seed))
    assert (host.reloads, engine.mirrored) == (0, None)


def test_an_engine_that_repacks_after_loading_equals_a_cold_load_at_every_version(run, tmp_path):
    host = Host(tmp_path, weights(0), after_loading=repack)
    engine = ServedEngine(host)
    for seed in (1, 2, 1):
        run(engine, weights(seed))
        assert host.holds(weights(seed))
    assert "'experts.0' differs" in engine.mirrored


@pytest.mark.parametrize("local", [True, False], ids=["beside its checkpoint", "with no checkpoint"])
def test_a_dummy_start_is_reloaded_once_and_then_written_in_place(run, tmp_path, local):
    host = Host(tmp_path if local else None, weights(0), dummy=True)
    engine = ServedEngine(host)
    for seed in (0, 1, 2):
        run(engine, weights(seed))
        assert host.holds(weights(seed))
    assert (host.reloads, engine.mirrored) == (1, None)


def test_a_parameter_that_the_engine_has_moved_is_followed(run, tmp_path):
    host = Host(tmp_path, weights(0))
    engine = ServedEngine(host)
    run(engine, weights(1))
    host.model.qk.data = host.model.qk.data.clone()
    run(engine, weights(2))
    assert host.holds(weights(2)) and host.reloads == 0


@pytest.mark.parametrize("after_loading", [lambda model: None, repack], ids=["in place", "mirrored"])
class TestBothWays:
    @pytest.fixture
    def host(self, tmp_path, after_loading):
        return Host(tmp_path, weights(0), after_loading)

    def test_a_failed_install_is_undone(self, run, host):
        engine = ServedEngine(host)
        run(engine, weights(1))
        host.faults = 1
        with pytest.raises(InstallError, match="out of memory"):
            run(engine, weights(2))
        assert host.holds(weights(1)) and engine.whole

    def test_a_tensor_that_the_loader_drops_is_refused(self, run, host):
        with pytest.raises(WeightsError, match="value_head"):
            run(ServedEngine(host), weights(1) | {"value_head": torch.ones(3)})
        assert host.holds(weights(0))

    def test_another_dtype_is_refused(self, run, host):
        with pytest.raises(WeightsError, match=r"'q' is .*float32"):
            run(ServedEngine(host), weights(1) | {"q": weights(1)["q"].float()})
        assert host.holds(weights(0))

    def test_another_shape_is_refused(self, run, host):
        with pytest.raises(WeightsError, match="'q'"):
            run(ServedEngine(host), weights(1) | {"q": torch.ones(16, 4).bfloat16()})
        assert host.holds(weights(0))

    def test_tensors_that_are_not_published_keep_their_values(self, run, host):
        run(ServedEngine(host), {"k": weights(1)["k"]}, "install.partial=true")
        assert host.holds(weights(0) | {"k": weights(1)["k"]})


def test_a_tensor_that_the_engine_skips_in_its_own_checkpoint_is_left_out(run, tmp_path):
    extra = {"inv_freq": torch.ones(3)}
    host = Host(tmp_path, weights(0) | extra)
    run(ServedEngine(host), weights(1) | extra)
    assert host.holds(weights(1))


def test_a_second_copy_of_a_tied_head_is_taken_only_while_it_is_equal(run, tmp_path):
    host = Host(tmp_path, weights(0))
    engine = ServedEngine(host)
    run(engine, weights(1) | {"head": weights(1)["embed"]})
    with pytest.raises(refit.RefitError, match="head"):
        run(engine, weights(2) | {"head": weights(3)["embed"]})
    assert host.holds(weights(1)) and host.reloads == 0


def test_a_part_of_the_model_is_refused_where_nothing_gives_the_rest(run):
    with pytest.raises(WeightsError, match="fills the engine's 'experts'"):
        run(ServedEngine(Host(None, weights(0), dummy=True)), {"k": weights(1)["k"]})


@pytest.mark.gpu
def test_weights_on_a_gpu_are_traced_and_written_in_place(run, tmp_path):
    host = Host(tmp_path, weights(0))
    host.model.cuda()
    engine = ServedEngine(host)
    for seed in (1, 2):
        run(engine, weights(seed))
    host.model.cpu()
    assert host.holds(weights(2)) and host.reloads == 0


def test_tensors_published_under_other_names_replace_the_checkpoints_in_a_reload(run, tmp_path):
    class FirstLoadWins(Model):  # as in vLLM's layerwise reload
        def load_weights(self, pairs):
            first = {}
            for name, tensor in pairs:
                first.setdefault(name.removeprefix("new."), tensor)
            super().load_weights(first.items())

    host = Host(tmp_path, weights(0))
    host.model.__class__ = FirstLoadWins
    engine = ServedEngine(host)
    for seed in (1, 2):
        run(engine, {f"new.{name}": tensor for name, tensor in weights(seed).items()})
        assert host.holds(weights(seed))


def test_an_undo_never_passes_off_a_blank_mirror_as_what_was_served(run):
    host = Host(None, weights(0), after_loading=repack)
    host.faults = 1
    with pytest.raises(InstallError, match="out of service"):
        run(engine := ServedEngine(host), weights(1))
    assert not engine.whole and host.holds(weights(1))


def test_a_dummy_start_has_the_padding_zeroed_that_no_element_is_copied_to(tmp_path):
    class Padded(torch.nn.Module):
        """A rank past the last real head: its loader only zeroes what it has of `heads`."""

        def __init__(self):
            super().__init__()
            self.norm, self.heads = (torch.nn.Parameter(torch.full((4,), 7.0), False) for _ in range(2))

        def load_weights(self, pairs):
            for name, tensor in pairs:
                self.norm.copy_(tensor) if name == "norm" else self.heads.zero_()

    saved, model = {"norm": torch.ones(4), "heads": torch.ones(4)}, Padded()
    save_file(saved, tmp_path / "model.safetensors")
    host = Host(None, {}, dummy=True)
    host.model, host.checkpoint = model, tmp_path
    uri = f"uri={tmp_path / 'run'}"
    with refit.publisher(uri) as publisher, refit.subscriber(ServedEngine(host), uri) as subscriber:
        subscriber.sync(publisher.publish(saved | {"norm": torch.ones(4) * 2}).version)
    assert (model.norm.tolist(), model.heads.tolist()) == ([2] * 4, [0] * 4)
