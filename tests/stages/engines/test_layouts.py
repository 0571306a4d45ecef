"""Refit learns how an engine rearranges a module, checks that against the live weights, and then writes in place."""

import gc
import re
from abc import ABC
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import refit
from refit.pipeline.errors import InstallError, WeightsError
from refit.stages.engines.loader.host import Host
from refit.stages.engines.servers.rank import ServedEngine
from tests.weights import raw, step

EXPERTS, ROWS, COLS = 3, 8, 16


class Experts(nn.Module):
    """Each expert's gate and up share one matrix. With `scales`, it has FP8 weights and a scale for each of the two."""

    def __init__(self, scales):
        super().__init__()
        weight = torch.zeros(EXPERTS, 2 * ROWS, COLS, dtype=torch.float8_e4m3fn if scales else torch.bfloat16)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scale = nn.Parameter(torch.zeros(EXPERTS, 2, 1), requires_grad=False) if scales else None


class Model(nn.ModuleList):
    def load_weights(self, pairs):
        for name, tensor in pairs:
            layer, expert, part, leaf = name.split(".")
            getattr(self[int(layer)], leaf).data[int(expert)].chunk(2)[part == "up"].copy_(tensor)


class Repacking(Host):
    name = "vLLM"

    def __init__(self, folder, tensors, process, dummy=False):
        self.scales = any("scale" in name for name in tensors)
        self.model, self.checkpoint, self.process = Model(Experts(self.scales) for _ in range(2)), folder, process
        if folder:
            save_file(tensors, folder / "model.safetensors")
        self.reloads, self.refusal, self.shortage = -1, None, {}
        self.reload({}.items() if dummy else tensors.items(), list(self.model))

    def unprocessed(self, module):
        return dict(Experts(self.scales).to("meta").named_parameters()) if self.processes(module) else {}

    def processes(self, module):
        return isinstance(module, Experts)

    def post_process(self, spare):
        self.process(spare)

    def cannot_reload(self, kinds, modules, failure):
        return self.refusal

    def lacks_memory(self, modules, paused):
        return self.shortage.get(paused)

    def reload(self, weights, modules):
        self.reloads += 1
        for module in modules:
            module._parameters.update(Experts(self.scales)._parameters)
        self.model.load_weights(weights)
        for module in modules:
            self.process(module)

    def rederive(self, plain):
        pass

    def holds(self, tensors):
        cold = Repacking(None, tensors, self.process).model.state_dict()
        return all(torch.equal(raw(value), raw(cold[name])) for name, value in self.model.state_dict().items())

    def sleep(self):
        for parameter in self.model.parameters():
            parameter.data.untyped_storage().fill_(0xFF)


def weights(seed, scale=None):
    random = torch.Generator().manual_seed(seed)
    names = [f"{layer}.{expert}.{part}" for layer in range(2) for expert in range(EXPERTS) for part in ("gate", "up")]
    made = {f"{name}.weight": torch.randn(ROWS, COLS, generator=random).bfloat16() for name in names}
    if scale is None:
        return made
    made = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in made.items()}
    return made | {f"{name}.scale": scale * 2.0 ** torch.randint(-9, 0, (1, 1), generator=random) for name in names}


@contextmanager
def following(host, folder, *overrides):
    """Gives a function that publishes and installs, with the subscriber and the engine as attributes."""
    engine, uri = ServedEngine(host), f"uri={folder / 'run'}"
    with refit.publisher(uri) as publisher, refit.subscriber(engine, uri, *overrides) as subscriber:

        def follow(tensors):
            subscriber.sync(publisher.publish(tensors).version)
            assert host.holds(tensors)

        follow.subscriber, follow.engine = subscriber, engine
        yield follow


def replacing(function):
    def process(module):
        module.weight.data = function(module.weight.data)

    return process


def random_layout(seed):
    """Shuffles rows and columns, and may pad them, put the columns in blocks, transpose, or call the bits integers."""
    random = torch.Generator().manual_seed(seed)
    pads, blocks, transposes, renames, keeps_columns = torch.rand(5, generator=random) < 0.5
    rows, cols = (torch.randperm(size + 8 * int(pads), generator=random) for size in (2 * ROWS, COLS))

    def layout(weight):
        weight = F.pad(weight, (0, 8 * int(pads), 0, 8 * int(pads)))[:, rows]
        weight = weight if keeps_columns else weight[:, :, cols]
        weight = weight.unflatten(-1, (-1, 8)).transpose(1, 2) if blocks else weight
        weight = (weight.mT if transposes else weight).contiguous()
        return weight.view(torch.int32) if renames else weight

    return replacing(layout)


@pytest.mark.parametrize("seed", range(16))
def test_any_separable_permutation_is_followed_in_place(tmp_path, seed):
    host, backend = Repacking(tmp_path, tensors := weights(0), random_layout(seed)), ("numba", "torch")[seed % 2]
    with following(host, tmp_path, f"install.backend={backend}") as follow:
        follow(tensors := weights(1))
        follow(step(tensors))
        assert follow.subscriber.check("v2").matches and follow.subscriber.check("v2").unchecked == ()
        assert not follow.subscriber.check("v1").matches
        host.sleep()
        assert follow.subscriber.sync("v1").repaired and host.holds(weights(1))
    assert (host.reloads, follow.engine.paths["loader_bytes"]) == (0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_on_a_gpu_too(tmp_path, seed):
    host = Repacking(tmp_path, weights(0), random_layout(seed))
    host.model.cuda()
    with following(host, tmp_path) as follow:
        follow(tensors := weights(1))
        follow(step(tensors))
    assert (host.reloads, follow.engine.paths["loader_bytes"]) == (0, 0)


def test_bytes_that_are_swizzled_as_block_scales_are_followed_in_place(tmp_path):
    """Tiles of 128 rows and 4 columns, as block-scaled kernels want them, are here of 8 and 4."""

    def swizzle(weight):
        return weight.view(len(weight), -1, 2, 4, COLS // 4, 4).permute(0, 1, 4, 3, 2, 5).reshape(len(weight), -1)

    host = Repacking(tmp_path, weights(0, scale=1), replacing(swizzle))
    with following(host, tmp_path) as follow:
        follow(weights(1, scale=1))
    assert (host.reloads, follow.engine.mirrored) == (0, None)


def test_learning_leaves_the_kernel_of_the_module_that_serves_alone(tmp_path):
    class Method(ABC):  # noqa: B024
        """An engine's quantisation method has an abstract base, and keeps the weights that it has processed."""

    def process(module):
        module.weight.data = vars(module).setdefault("quant_method", Method()).kernel = module.weight.data.flip(1)

    host = Repacking(tmp_path, weights(0), process)
    with following(host, tmp_path) as follow:
        follow(weights(1))
    assert host.reloads == 0 and all(
        each.quant_method.kernel.data_ptr() == each.weight.data_ptr() for each in host.model
    )


def test_spares_are_freed_without_a_garbage_collection(tmp_path):
    def process(module):
        module.weight.weight_loader = module.forward  # as in the engines, a parameter refers back to its module
        module.weight.data = module.weight.data.flip(1)
        alive.append(sum(not spare.expired() for spare in spares))
        spares.append(StorageWeakRef(module.weight.untyped_storage()))

    spares, alive = [], []
    host = Repacking(tmp_path, weights(0), process)
    host.post_process, host.process, spares[:], alive[:] = process, replacing(lambda weight: weight.flip(1)), [], []
    gc.disable()
    try:
        with following(host, tmp_path) as follow:
            follow(weights(1))
    finally:
        gc.enable()
    assert alive == [0, 1, 1]  # what became of the first is kept, to check the layout against


def skew(weight):
    return torch.stack([row.roll(number, -1) for number, row in enumerate(weight.unbind(1))], 1)


def with_sums(module):
    module.weight.data = module.weight.data.flip(1)
    module.register_buffer("sums", module.weight.sum(-1))


def unlike_for_the_third_expert(weight):
    return torch.cat([weight[:2].flip(1), weight[2:].flip(2)])


@pytest.mark.parametrize(
    ("process", "reason"),
    [
        (replacing(skew), "does not move all rows, and all columns, alike"),
        (replacing(lambda weight: weight * 2), "computes new values"),
        (replacing(lambda weight: weight[:, :, [*range(COLS - 1), 0]]), "in several places"),
        (replacing(lambda weight: weight.flip(1).clamp(min=-1)), "differs from what its checkpoint holds"),
        (replacing(unlike_for_the_third_expert), "differs from what its checkpoint holds"),
        (with_sums, "derives .*sums"),
    ],
    ids=["skewed", "doubled", "repeated", "clamped", "not alike", "with a derived tensor"],
)
def test_a_transform_that_is_no_separable_permutation_is_detected_and_mirrored(tmp_path, process, reason):
    with following(Repacking(tmp_path, weights(0), process), tmp_path) as follow:
        for seed in (1, 2):
            follow(weights(seed))
    assert follow.engine.paths["in_place_bytes"] == 0
    assert re.search(reason, follow.engine.mirrored)


def test_after_a_dummy_start_one_real_load_verifies_the_layout(tmp_path):
    host = Repacking(tmp_path, weights(0), random_layout(1), dummy=True)
    with following(host, tmp_path) as follow:
        for seed in (1, 2, 3):
            follow(weights(seed))
    assert (host.reloads, follow.engine.mirrored) == (1, None)


def test_rearranged_tensors_that_the_version_lacks_come_back_from_the_checkpoint(tmp_path):
    host, uri = Repacking(tmp_path, weights(0), random_layout(1)), f"uri={tmp_path / 'run'}"
    version = {name: tensor for name, tensor in weights(1).items() if "gate" in name}
    with (
        refit.publisher(uri) as publisher,
        refit.subscriber(ServedEngine(host), uri, "install.partial=true") as subscriber,
    ):
        subscriber.sync(publisher.publish(version).version)
        host.sleep()
        subscriber.sync("v1")
    assert host.holds(weights(0) | version) and host.reloads == 0


def requantise(module):
    rounded = module.scale.log2().ceil().exp2()
    ratios = (module.scale / rounded).repeat_interleave(ROWS, 1)
    module.weight.data, module.scale.data = (module.weight.float() * ratios).to(module.weight.dtype), rounded


def requantise_and_pack(module):
    requantise(module)
    exponents = (module.scale.repeat_interleave(ROWS, 1).view(torch.int32) >> 23).to(torch.uint8)
    module.scale.data = F.pad(exponents, (0, 3)).view(torch.int32)


@pytest.mark.parametrize("process", [requantise, requantise_and_pack])
def test_fp8_is_in_place_for_as_long_as_requantising_leaves_it_alone(tmp_path, process):
    host = Repacking(tmp_path, weights(0, scale=1), process)
    with following(host, tmp_path) as follow:
        follow(weights(1, scale=1))
        host.model[1].scale.data[2, 1] = 4
        assert follow.subscriber.sync("v1").repaired and host.holds(weights(1, scale=1))
        assert (host.reloads, follow.engine.mirrored) == (0, None)
        with pytest.raises(InstallError, match=r"not powers of two.*capture\.scales.*at v1, and serving"):
            follow(weights(2, scale=0.7))
        assert host.holds(weights(1, scale=1))
        follow(weights(3, scale=0.7))
        assert "requantises" in follow.engine.mirrored


def test_an_engine_that_does_not_requantise_takes_any_scales_in_place(tmp_path):
    host = Repacking(tmp_path, weights(0, scale=1), lambda module: None)
    with following(host, tmp_path) as follow:
        follow(weights(1, scale=0.7))
    assert host.reloads == 0


def test_no_spare_is_post_processed_in_the_pause(tmp_path):
    host, uri = Repacking(tmp_path, weights(0, scale=1), lambda module: None), f"uri={tmp_path / 'run'}"
    with refit.publisher(uri) as publisher, refit.subscriber(ServedEngine(host), uri) as subscriber:
        update, spares = subscriber.stage(publisher.publish(weights(1, scale=0.7)).version), []
        host.post_process = spares.append
        update.install()
    assert spares == [] and host.holds(weights(1, scale=0.7))


def invert_scales(module):
    """As for NVFP4: the bytes are only moved, and new values come from a scale of the entire matrix."""
    module.weight.data, module.scale.data = module.weight.data.flip(1), 1 / module.scale.data
    module.register_buffer("alpha", module.scale.data.amax(1))


def with_scales_of(scaled, tensors):
    return tensors | {name: tensor for name, tensor in scaled.items() if "scale" in name}


def test_weights_stay_in_place_beside_scalars_that_the_engine_computes_with(tmp_path):
    host = Repacking(tmp_path, weights(0, scale=0.7), invert_scales)
    with following(host, tmp_path) as follow:
        follow(first := weights(1, scale=0.7))
        host.reloads = 0
        follow(second := with_scales_of(first, weights(2, scale=0.7)))
        assert host.reloads == 0
        follow(third := second | {"1.2.up.scale": torch.full((1, 1), 0.123)})
        assert host.reloads == 1
        host.sleep()
        assert follow.subscriber.sync("v3").repaired and host.holds(third)
    assert follow.engine.paths["loader_bytes"] == 2 * EXPERTS * 2 * 4


def test_a_reload_from_live_memory_that_fails_half_way_is_undone(tmp_path):
    def failing_once(module):
        if faults:
            faults.pop().untyped_storage().fill_(7)
            raise RuntimeError("out of memory")
        invert_scales(module)

    faults = []
    host = Repacking(tmp_path, weights(0, scale=0.7), failing_once)
    with following(host, tmp_path) as follow:
        follow(weights(1, scale=0.7))
        faults.append(host.model[0].weight.data)  # as an engine does that loads into the memory that serves
        with pytest.raises(InstallError, match=r"out of memory.*at v1, and serving"):
            follow(weights(2, scale=0.7))
    assert host.holds(weights(1, scale=0.7))


def test_weights_that_depend_on_rare_values_of_their_scalars_move_to_a_mirror(tmp_path):
    def process(module):
        if module.scale.max() > 1000:
            module.weight.data = (module.weight.float() / 2).to(module.weight.dtype)
        invert_scales(module)

    host = Repacking(tmp_path, weights(0, scale=0.7), process)
    with following(host, tmp_path) as follow:
        follow(weights(1, scale=0.7))
        with pytest.raises(InstallError, match=r"through a mirror, because it changes.*at v1, and serving"):
            follow(weights(2, scale=1e7))
        assert host.holds(weights(1, scale=0.7))
        for seed in (2, 3):
            follow(weights(seed, scale=1e7))


@pytest.mark.parametrize("fault", ["cannot work", "no memory", "no memory in the pause"])
def test_a_reload_that_would_fail_is_refused_with_nothing_written(tmp_path, fault):
    host, advice = Repacking(tmp_path, weights(0), replacing(skew)), "it cannot. Use --flag."
    host.refusal = advice if fault == "cannot work" else None
    host.shortage = {"pause" in fault: advice} if "memory" in fault else {}
    engine, uri = ServedEngine(host), f"uri={tmp_path / 'run'}"
    with refit.publisher(uri) as publisher, refit.subscriber(engine, uri) as subscriber:
        publisher.publish(weights(1))
        with pytest.raises(WeightsError, match=r"a second time, because its '0\.0\.gate\.weight'.*Use --flag"):
            update, engine.paused = subscriber.stage(), True
            update.install()
    assert host.holds(weights(0)) and host.reloads == 0 and engine.whole
