"""Each tensor of a served model takes its own path, and the proof ends in live memory on all of them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import refit
from refit.pipeline.errors import InstallError, WeightsError
from refit.stages.engines.loader import mirror
from refit.stages.engines.servers.rank import ServedEngine
from tests.stages.engines.layered_server import LayeredHost, holding, weights

KINDS = pytest.mark.parametrize("options", [{}, {"repacks": True, "computes": True}], ids=["plain", "transformed"])
MLP = ["mlp.bias", "mlp.down", "mlp.up"]


class Run:
    """One history, and an engine that follows it."""

    def __init__(self, stack, uri, engine, partial):
        self.engine = engine
        self.publisher = stack.enter_context(refit.publisher(f"uri={uri}"))
        self.subscriber = stack.enter_context(refit.subscriber(engine, f"uri={uri}", f"install.partial={partial}"))

    def step(self, tensors):
        return self.subscriber.sync(self.publisher.publish(tensors).version)


@pytest.fixture
def follow(tmp_path):
    with ExitStack() as stack:

        def start(host, history="run", partial=False):
            engine = host if isinstance(host, ServedEngine) else ServedEngine(host)
            return Run(stack, tmp_path / history, engine, partial)

        yield start


def only(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def test_a_checkpoint_with_a_float32_tensor_follows_a_bfloat16_trainer_wholly_in_place(follow, tmp_path):
    host = LayeredHost(tmp_path, first := weights(0, gate=torch.float32))
    run, host.faults = follow(host), 1
    with pytest.raises(InstallError, match="out of memory"):
        run.step(weights(0))
    assert host.holds(first)
    for seed in (0, 1):
        run.step(weights(seed))
        assert host.holds(weights(seed))
    assert (host.model.given, run.engine.paths["loader_bytes"]) == ([], 0)
    host.model.gate.w.data.view(torch.int32)[2] += 1  # in the low half, which the version's digest does not reach
    assert run.subscriber.sync(run.subscriber.version).repaired == ("gate.w",)
    assert host.holds(weights(1))


def test_only_what_the_loader_computes_is_mirrored_and_only_when_it_changes_is_it_loaded(follow, tmp_path):
    host = LayeredHost(tmp_path, weights(0), computes=True)
    run = follow(host)
    run.step(weights(1))
    assert host.holds(weights(1)) and sorted(host.model.given) == ["gate.w", "norm.w"]
    assert (run.engine.paths["loader_names"], run.engine.paths["loader_bytes"]) == (["gate.w"], 8)
    host.model.given.clear()
    run.step(later := weights(1) | only(weights(2), "mlp"))
    assert host.holds(later) and host.model.given == []


def test_a_repacked_module_goes_through_the_loader_with_its_companions_and_no_others(follow, tmp_path):
    host = LayeredHost(tmp_path, weights(0), repacks=True)
    run = follow(host)
    run.step(weights(1))
    host.model.given.clear()
    run.step(later := weights(1) | only(weights(2), ("mlp.bias", "embed")))
    assert host.holds(later) and host.model.given == run.engine.paths["loader_names"] == MLP


@KINDS
def test_two_ranks_mirror_only_their_boxes_and_a_loader_that_zeroes_its_input_causes_no_drift(tmp_path, options):
    uri, store = f"uri={tmp_path / 'run'}", torch.distributed.HashStore()
    hosts = [LayeredHost(tmp_path, weights(0), rank=rank, ranks=2, **options) for rank in range(2)]
    with refit.publisher(uri) as publisher:
        for seed in (1, 2, 3):
            publisher.publish(weights(seed))

    def rank(number):
        engine = ServedEngine(hosts[number])
        with refit.subscriber(engine, uri, group=refit.Group(store, number, 2)) as subscriber:
            for seed in (1, 2, 3):
                assert subscriber.sync(f"v{seed}").repaired == () and hosts[number].holds(weights(seed))
        return engine.paths["loader_bytes"]

    with ThreadPoolExecutor(2) as pool:
        half, gate, bias = 2 * 32 * 8 * 2, 8, 16
        assert list(pool.map(rank, range(2))) == ([half + gate + bias, half + gate] if options else [0, 0])


def test_a_reload_that_leaves_out_the_shuffle_of_a_cold_start_is_not_served(follow, tmp_path):
    host = LayeredHost(tmp_path, weights(0), repacks=True)
    host.repacks = False
    run = follow(host)
    with pytest.raises(InstallError, match=r"rearranged 'mlp\.down' at its start.*out of service"):
        run.step(weights(1))
    assert run.subscriber.version is None


def test_a_mirror_that_would_not_fit_is_refused_before_it_is_made(follow, tmp_path, monkeypatch):
    assert mirror.free_bytes() > 0
    monkeypatch.setattr(mirror, "free_bytes", lambda: 3000)
    host = LayeredHost(tmp_path, weights(0), repacks=True)
    host.local_ranks = 2
    with pytest.raises(WeightsError, match=r"mirror of 2.06e-06 GB.*'mlp.down' differs.*2 rank"):
        follow(host).step(weights(1))
    assert host.holds(weights(0))


@KINDS
@pytest.mark.parametrize("published", ["", "mlp.up", "embed"], ids=["all", "a companion", "neither"])
@pytest.mark.parametrize("harm", ["sleep", "foreign reload"])
def test_whatever_is_lost_comes_back_from_the_version_or_the_checkpoint(follow, tmp_path, options, published, harm):
    host = LayeredHost(tmp_path, weights(0), **options)
    run, version = follow(host, partial=True), only(weights(1), published)
    run.step(version)
    assert run.subscriber.sync("v1") is None
    host.sleep() if harm == "sleep" else host.load(weights(7))
    assert run.subscriber.sync("v1").repaired
    assert host.holds(weights(0) | version) and run.subscriber.sync("v1") is None


@KINDS
def test_one_stray_write_shows_in_any_tensor(follow, tmp_path, options):
    host = LayeredHost(tmp_path, weights(0), **options)
    run = follow(host, partial=True)
    run.step(version := only(weights(1), ("mlp.up", "embed")))
    for name in host.model.state_dict():
        if name == "norm.plus_one" and not options:
            continue
        host.model.state_dict()[name].view(-1)[-1] += 1  # the embedding's last row is padding
        assert run.subscriber.sync("v1").repaired, name
        assert host.holds(weights(0) | version), name


def test_a_small_parameter_that_no_checkpoint_has_comes_back_too(follow, tmp_path):
    host = LayeredHost(tmp_path, weights(0))
    host.model.attention = holding(k_scale=1)
    run = follow(host)
    run.step(weights(1))
    host.sleep()
    assert "attention.k_scale" in run.subscriber.sync("v1").repaired and host.model.attention.k_scale == 0


@KINDS
def test_a_later_history_of_some_tensors_leaves_the_others_alone(follow, tmp_path, options):
    host = LayeredHost(tmp_path, weights(0), **options)
    follow(engine := ServedEngine(host)).step(weights(1))
    run = follow(engine, "other", partial=True)
    run.step(version := only(weights(2), "mlp.up"))
    assert host.holds(weights(1) | version)
    host.sleep()
    with pytest.raises(InstallError, match=r"has lost '\w+\.\w+'.*out of service"):
        run.subscriber.sync("v1")
    assert run.subscriber.version is None and not engine.whole


@KINDS
def test_a_checkpoint_that_has_changed_on_disk_is_not_passed_off_as_the_lost_tensor(follow, tmp_path, options):
    host = LayeredHost(tmp_path, weights(0), **options)
    run = follow(host, partial=True)
    run.step(only(weights(1), "embed"))
    (tmp_path / "model.safetensors").unlink()
    LayeredHost(tmp_path, weights(5))
    host.model.mlp.bias.zero_()
    with pytest.raises(InstallError, match=r"has lost 'mlp\.bias'"):
        run.subscriber.sync("v1")
    assert run.subscriber.version is None


def test_a_possible_copy_of_a_weight_and_a_tensor_that_the_loader_skips_are_each_named_once(follow, tmp_path, caplog):
    host = LayeredHost(tmp_path, weights(0) | {"mtp.w": torch.ones(2)})
    run = follow(host)
    host.model.mlp.cached, host.model.mlp.workspace = host.model.mlp.up.float().square(), torch.zeros(5)
    for seed in (1, 2):
        run.step(weights(seed) | {"mtp.w": torch.ones(2) * seed})
    assert [caplog.text.count(name) for name in ("'mlp.cached'", "'mtp.w'", "workspace")] == [1, 1, 0]
    assert len(run.engine.paths["notes"]) == 2


def test_a_copy_made_at_run_time_follows_its_weight(follow, tmp_path):
    host = LayeredHost(tmp_path, weights(0))
    run = follow(host)
    host.model.mlp.cached = host.model.mlp.up.t().float().contiguous()
    for seed in (1, 2):
        run.step(weights(seed))
        assert torch.equal(host.model.mlp.cached, weights(seed)["mlp.up"].t().float())
    assert run.engine.paths["notes"] == []


def test_no_version_is_claimed_while_a_matrix_computed_from_a_weight_stays_as_it_was(follow, tmp_path):
    host = LayeredHost(tmp_path, weights(0))
    run = follow(host)
    host.model.mlp.scaled = host.model.mlp.up * 0.3
    for error in (InstallError, WeightsError):  # the second time before any pause
        with pytest.raises(error, match=r"computes with 'mlp\.scaled'"):
            run.step(weights(1))
        assert run.subscriber.version is None and run.engine.whole and host.holds(weights(0))


class Draft(nn.Module):
    """It has the target's embedding in place of its own, as engines arrange after loading."""

    def __init__(self, target):
        super().__init__()
        self.mtp, self.embed, self.mlp = holding(w=4), target.embed, None

    def load_weights(self, pairs):
        for name, tensor in pairs:
            if name.startswith("mtp."):
                {"mtp.w": self.mtp.w, "mtp.embed": self.embed.w[:5]}[name].data.copy_(tensor)


@pytest.mark.parametrize("own_checkpoint", [False, True], ids=["MTP layers", "a separate draft"])
def test_a_draft_changes_in_the_targets_transaction_if_it_has_the_targets_checkpoint(follow, tmp_path, own_checkpoint):
    def layers(value):
        return {"mtp.w": torch.full((4,), value).bfloat16(), "mtp.embed": torch.full((5, 8), value).bfloat16()}

    host = LayeredHost(tmp_path, weights(0) | layers(1.0))
    draft = LayeredHost(tmp_path / "draft" if own_checkpoint else tmp_path, layers(1.0))
    draft.model, host.draft_hosts = Draft(host.model), [draft]
    draft.model.mtp.w.fill_(1)
    run = follow(host)
    run.step(weights(1) | layers(2.0))
    draft.faults = 1
    with pytest.raises(InstallError, match="out of memory"):
        run.step(weights(2) | layers(3.0))
    draft.model.mtp.w.zero_()
    run.subscriber.sync("v1")
    assert host.holds(weights(1)) and draft.model.mtp.w.tolist() == [1 if own_checkpoint else 2] * 4


def test_experts_that_are_published_transposed_follow_in_place(follow, tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.mlp = holding(up=(2, 4, 4), down=(2, 4, 3)), None

        def load_weights(self, pairs):
            for name, tensor in pairs:
                self.get_parameter(name).data.copy_(tensor.mT)

    ours = {"experts.up": torch.randn(2, 4, 4).bfloat16(), "experts.down": torch.randn(2, 4, 3).bfloat16()}
    host = LayeredHost(tmp_path, saved := {name: -tensor.mT.contiguous() for name, tensor in ours.items()})
    host.model = Packed()
    host.model.load_weights(saved.items())
    run = follow(host)
    run.step(ours)
    assert all(torch.equal(host.model.get_parameter(name), ours[name]) for name in ours) and not run.engine.mirrored


def test_check_names_what_differs_leaves_what_is_transformed_unchecked_and_makes_no_mirror(follow, tmp_path):
    host = LayeredHost(tmp_path, weights(0), computes=True)
    run = follow(host)
    run.publisher.publish(weights(1))
    host.load(weights(1))
    report = run.subscriber.check()
    assert (report.matches, report.unchecked) == (True, ("gate.w",))
    host.model.mlp.down.data.view(torch.int16)[3, 3] ^= 1
    assert run.subscriber.check().differing == ("mlp.down",) and run.engine.paths["loader_bytes"] == 0


@KINDS
@pytest.mark.parametrize("left_out", ["embed.w", "mlp.down", "gate.w"])
def test_a_version_that_lacks_a_tensor_is_refused_and_a_check_lists_it(follow, tmp_path, options, left_out):
    host = LayeredHost(tmp_path, weights(0), **options)
    run, version = follow(host), weights(1)
    del version[left_out]
    with pytest.raises(WeightsError, match=rf"'{left_out}' is not in it.*install\.partial=true"):
        run.step(version)
    assert host.holds(weights(0)) and left_out in run.subscriber.check().unchecked


@pytest.mark.parametrize(("published", "refused"), [((), False), (("visual.a",), True)])
def test_a_tower_and_a_calibrated_scale_may_be_left_out_but_not_half_a_tower(follow, tmp_path, published, refused):
    class Seeing(nn.Module):
        def __init__(self):
            super().__init__()
            self.text, self.visual = holding(w=4, k_scale=1), holding(a=4, b=4)

        def load_weights(self, pairs):
            for name, tensor in pairs:
                self.get_parameter(name).data.copy_(tensor)

    saved = {name: torch.ones_like(tensor) for name, tensor in Seeing().state_dict().items()}
    save_file(saved, tmp_path / "model.safetensors")
    host = LayeredHost(tmp_path, weights(0))
    host.model = Seeing()
    host.model.mlp = None
    host.model.load_weights(saved.items())
    with pytest.raises(WeightsError, match=r"'visual\.b' is not in it") if refused else nullcontext():
        follow(host).step({name: saved[name] * 2 for name in ("text.w", *published)})
    assert host.model.text.w[0] == (1 if refused else 2) and host.model.visual.a[0] == 1
