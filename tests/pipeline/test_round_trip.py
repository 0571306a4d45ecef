import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import refit
from refit.pipeline.config.build import open_publisher, open_subscriber
from refit.pipeline.config.compose import compose
from refit.pipeline.geometry.tensors import DTYPES, INTEGERS
from tests.weights import GRAPHS, assert_same_bits, blank, cloned, model, noise, raw, step

BACK_ENDS = {"numba": [], "torch": ["++diff.base=device", "install.backend=torch"]}


def overrides(graph, back_end):
    return [f"graph={graph}", *BACK_ENDS[back_end][graph == "full" :]]


def scattered(tensor, how):
    """The same values in memory that is transposed, or has gaps."""
    if how == "plain" or not tensor.dim():
        return tensor.clone()
    bits = tensor.view(INTEGERS[tensor.itemsize])
    if how == "transposed":
        order = list(reversed(range(tensor.dim())))
        return bits.permute(order).contiguous().permute(order).view(tensor.dtype)
    return (
        torch.zeros([2 * n + 1 for n in tensor.shape], dtype=bits.dtype)[(slice(1, None, 2),) * tensor.dim()]
        .copy_(bits)
        .view(tensor.dtype)
    )


MEMORY = st.sampled_from(["plain", "transposed", "gaps"])
SHAPES = st.lists(st.integers(0, 9), max_size=4) | st.tuples(st.integers(1, 3), st.integers(60, 5000))
TENSORS = st.lists(
    st.tuples(st.sampled_from(sorted(set(DTYPES) - {"F4"})), SHAPES, MEMORY, MEMORY), min_size=1, max_size=5
)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("graph", GRAPHS)
def test_any_weights_arrive_exactly(tmp_path_factory, graph, back_end):
    config = compose(overrides(graph, back_end))
    stages = refit.graph(*overrides(graph, back_end), "capture.nonfinite=allow")

    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(
        tensors=TENSORS,
        steps=st.lists(st.tuples(st.sampled_from([0, 0.002, 0.05, 0.3, 1]), st.booleans(), st.booleans()), max_size=3),
        chunk_bytes=st.sampled_from([200, 1001, 4096, 1 << 20]),
        workers=st.sampled_from([0, 2]),
    )
    def round_trip(tensors, steps, chunk_bytes, workers):
        config.uri, config.chunk_bytes, config.workers = str(tmp_path_factory.mktemp("run")), chunk_bytes, workers
        generator = torch.Generator().manual_seed(len(tensors))
        weights, target = {}, {}
        for number, (dtype, shape, here, there) in enumerate(tensors):
            weights[f"t{number}"] = scattered(noise(shape, DTYPES[dtype], generator), here)
            target[f"t{number}"] = scattered(noise(shape, DTYPES[dtype], generator), there)
        with open_publisher(config, graph=stages) as sender, open_subscriber(target, config, graph=stages) as receiver:
            first = cloned(weights)
            for seed, (share, streamed, synced) in enumerate([(0, False, True), *steps, (0.01, False, True)]):
                step(weights, share, seed)
                sender.publish(reversed(weights.items()) if streamed else weights)
                if synced:
                    receiver.sync()
                    assert_same_bits(target, weights)
            receiver.sync("v1")
            assert_same_bits(target, first)

    round_trip()


@pytest.mark.parametrize("graph", GRAPHS)
def test_every_dtype_and_odd_shape_and_special_value_is_exact(tmp_path, graph):
    def weights_at(seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = {"scalar": (), "empty": (0, 3), "odd": (7,), "matrix": (5, 13)}
        weights = {
            f"{d}.{n}": noise(s, DTYPES[d], generator) for d in DTYPES for n, s in shapes.items() if s or d != "F4"
        }
        # Two NaNs that differ only in payload, and zeros that differ only in sign, compare the wrong way as floats.
        weights["nan"] = torch.tensor([0x7FC00001 + seed, 0x7FC00001], dtype=torch.int32).view(torch.float32)
        weights["zero"] = torch.tensor([0.0, -0.0]).roll(seed).bfloat16()
        return weights | {"strided": noise((6, 8), torch.float16, generator).t()[1::2]}

    target = blank(weights_at(0))
    with (
        refit.publisher(f"uri={tmp_path}", f"graph={graph}", "capture.nonfinite=allow") as sender,
        refit.subscriber(target, f"uri={tmp_path}") as receiver,
    ):
        for seed in range(3):
            sender.publish(weights_at(seed))
            receiver.sync()
            assert_same_bits(target, weights_at(seed))


@pytest.mark.parametrize(
    "chosen",
    [
        ["encode.compression=lz4"],
        ["encode.compression=none"],
        ["encode.level=9", "checksum=digest"],
        ["checksum=adler32", "diff=xor"],
        ["diff=whole"],
        ["graph=xor_delta", "checksum=xxh3"],
        ["graph=xor_delta", "upload=objects"],
        ["graph=full", "checksum=digest"],
        ["memory_bytes=4096"],
    ],
    ids=" ".join,
)
def test_stages_and_stores_swap_by_override_and_a_subscriber_needs_only_the_uri(moto_uri, chosen):
    weights = model()
    with (
        refit.publisher(f"uri={moto_uri}", *chosen) as sender,
        refit.subscriber(target := blank(weights), f"uri={moto_uri}") as receiver,
    ):
        for share in (0, 0.02, 0.9):
            sender.publish(step(weights, share))
            receiver.sync()
            assert_same_bits(target, weights)


def test_a_history_may_change_graph_and_chunk_size_between_publishers(tmp_path):
    weights = model()
    with refit.subscriber(target := blank(weights), f"uri={tmp_path}") as receiver:
        for number, graph in enumerate(["sparse_delta", "xor_delta", "sparse_delta", "sparse_delta"]):
            with refit.publisher(f"uri={tmp_path}", f"graph={graph}", f"chunk_bytes={1000 << number}") as sender:
                assert sender.publish(step(weights, seed=number)).base == (f"v{number}" if number else None)
            if not number:
                receiver.sync()
        report = receiver.sync()
    assert report.wire_bytes < report.total_bytes / 3
    assert_same_bits(target, weights)


class Tied(torch.nn.Module):
    def __init__(self, seed, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens))


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("tied", [True, False])
def test_one_copy_of_tied_weights_travels_and_the_tie_survives(tmp_path, graph, tied):
    trainer, generator, tokens = Tied(0), Tied(1, tied), torch.arange(50)
    addresses = [parameter.data_ptr() for parameter in generator.parameters()]
    with (
        refit.publisher(f"uri={tmp_path}", f"graph={graph}") as sender,
        refit.subscriber(generator, f"uri={tmp_path}") as receiver,
    ):
        for seed in range(2):
            step(dict(trainer.named_parameters()), seed=seed)
            assert sender.publish(trainer).total_bytes == trainer.embed.weight.nbytes
            receiver.sync()
            assert torch.equal(generator(tokens), trainer(tokens))
    assert [parameter.data_ptr() for parameter in generator.parameters()] == addresses
    assert (generator.head.weight is generator.embed.weight) == tied


@pytest.mark.parametrize("graph", GRAPHS)
def test_weights_that_differ_are_never_squeezed_into_one_tied_tensor(tmp_path, graph):
    trainer, generator = Tied(0, tied=False), Tied(1)
    trainer.head.weight.data.copy_(trainer.embed.weight)
    with (
        refit.publisher(f"uri={tmp_path}", f"graph={graph}") as sender,
        refit.subscriber(generator, f"uri={tmp_path}") as receiver,
    ):
        for _ in range(2):  # two published tensors with equal bits are written once, not twice
            for parameter in trainer.parameters():
                step({"own": parameter})
            sender.publish(trainer)
            receiver.sync()
            assert torch.equal(generator.head.weight, trainer.head.weight)
        before = raw(generator.head.weight)
        step({"own": trainer.head.weight}, seed=5)
        sender.publish(trainer)
        with pytest.raises(refit.WeightsError, match=r"'embed.weight' and 'head.weight' are tied here but differ"):
            receiver.sync()
        assert receiver.version == "v2" and torch.equal(raw(generator.head.weight), before)
