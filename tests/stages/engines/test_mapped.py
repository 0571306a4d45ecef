"""Tensor-parallel engines with fused, sliced, packed and transposed weights, on gloo processes."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import refit
from refit.stages.engines.module import MappedEngine
from tests.stages.weights.ranks import on_ranks
from tests.stages.weights.samples import GRAPHS, bits, schema_of, step, write

SHAPES = {"embed": (7, 4), "q": (8, 4), "k": (4, 4), "v": (4, 4), "o": (4, 8), "norm": (4,)} | {
    f"experts.{e}.{part}": (4, 8) if part == "down" else (8, 4) for e in range(4) for part in ("gate", "up", "down")
}


def checkpoint():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()}


def layout(rank, ranks):
    """There are two key heads, so with four ranks each is on two of them."""

    def arrange(w):
        mine = {name: w[name].chunk(2)[rank * 2 // ranks] for name in "kv"}
        yield "qkv", torch.cat([w["q"].chunk(ranks)[rank], mine["k"], mine["v"]])
        yield "o", w["o"].chunk(ranks, dim=1)[rank].t()
        yield "embed", F.pad(w["embed"], (0, 0, 0, 1)).chunk(ranks)[rank]
        halves = [[w[f"experts.{e}.{part}"].chunk(ranks)[rank] for part in ("gate", "up")] for e in range(4)]
        yield "w13", torch.stack([torch.cat(pair) for pair in halves])
        yield "w2", torch.stack([w[f"experts.{e}.down"] for e in range(4)]).chunk(ranks, dim=2)[rank]

    return arrange


def cold_load(tensors, arrange):
    return {name: tensor.contiguous().clone() for name, tensor in [*arrange(tensors), ("norm", tensors["norm"])]}


def blank(arrange):
    return {name: tensor.zero_() for name, tensor in cold_load(checkpoint(), arrange).items()}


def history():
    """Whole; only k changed; only the up half of expert 2; a little of everything."""
    tensors = checkpoint()
    yield tensors
    tensors["k"] += 4
    yield tensors
    tensors["experts.2.up"] += 4
    yield tensors
    step(tensors)
    yield tensors


def follow(uri):
    arrange = layout(dist.get_rank(), dist.get_world_size())
    live = blank(arrange)
    views, changes = {name: tensor.view(-1) for name, tensor in live.items()}, []
    with refit.subscriber(MappedEngine(live, arrange), f"uri={uri}") as subscriber:
        for number, tensors in enumerate(history(), 1):
            before = {name: tensor.clone() for name, tensor in live.items()}
            subscriber.sync(f"v{number}")
            expected = cold_load(tensors, arrange)
            assert bits(live) == bits(expected)
            assert all(torch.equal(view, expected[name].view(-1)) for name, view in views.items())
            rows = {name: (live[name] != before[name]).any(-1).nonzero().tolist() for name in live}
            changes.append({name: changed for name, changed in rows.items() if changed})
    return changes


@pytest.mark.parametrize(("graph", "ranks"), [*((graph, 2) for graph in GRAPHS), ("sparse_delta", 4)])
def test_a_change_lands_in_exactly_its_destination_and_shows_through_old_views(graph, ranks, tmp_path):
    with refit.publisher(f"uri={tmp_path}", f"graph={graph}") as publisher:
        for tensors in history():
            publisher.publish(tensors)
    own = 8 // ranks  # rows of q, or of one gate, on a rank
    for _, only_k, only_up, _ in on_ranks(ranks, follow, tmp_path):
        assert only_k == {"qkv": [[own], [own + 1]]}
        assert only_up == {"w13": [[2, row] for row in range(own, 2 * own)]}


def meet_an_unmapped_name(uri):
    arrange = layout(dist.get_rank(), 2)
    live = blank(arrange)
    with (
        refit.subscriber(MappedEngine(live, arrange), f"uri={uri}") as subscriber,
        pytest.raises(refit.RefitError, match=r"mtp\.weight"),
    ):
        subscriber.sync()
    assert bits(live) == bits(blank(arrange))
    with refit.subscriber(MappedEngine(live, arrange, ignore="mtp.*"), f"uri={uri}") as subscriber:
        subscriber.sync()
    return bits(live)


def test_a_published_name_that_no_rank_maps_is_an_error_unless_it_is_ignored(tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(checkpoint() | {"mtp.weight": torch.ones(3)})
    expected = [bits(cold_load(checkpoint(), layout(rank, 2))) for rank in range(2)]
    assert on_ranks(2, meet_an_unmapped_name, tmp_path) == expected


def test_a_destination_that_nothing_fills_is_named(tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(checkpoint())
    engine = MappedEngine(blank(layout(0, 1)) | {"qkv_bias": torch.zeros(3)}, layout(0, 1))
    with refit.subscriber(engine, f"uri={tmp_path}") as subscriber, pytest.raises(refit.RefitError, match="qkv_bias"):
        subscriber.sync()


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (lambda w: {"qkv": torch.cat([w["q"], w["k"]])}, r"'qkv' is \(16, 4\) here, .* give \(12, 4\)"),
        (lambda w: {"qkv": torch.cat([w[x] for x in "qkvv"])}, r"'qkv' is \(16, 4\) here, .* give \(20, 4\)"),
        (lambda w: {"qkv": w["q"][:0]}, r"'qkv' is \(16, 4\) here, .* give \(0, 4\)"),
        (lambda w: [("qkv", w["q"]), ("qkv", w["k"])], "makes 'qkv' twice"),
        (lambda w: {"kvq": w["q"]}, "does not have: 'kvq'"),
        (lambda w: {"qkv": w["query"]}, "needs 'query'"),
        (lambda w: {"qkv": torch.zeros(16, 4)}, "a Tensor for 'qkv'"),
        (lambda w: {"qkv": w["q"] * 2}, "MirrorEngine"),
        (lambda w: {"qkv": w["q"].permute(0, 0)}, "The layout failed"),
        (lambda w: {"qkv": torch.cat([w[x] for x in "qkv"]).view(torch.int16)}, "another dtype"),
    ],
)
def test_a_layout_that_does_not_cover_a_destination_once_is_refused(arrange, message):
    with pytest.raises(refit.RefitError, match=message):
        MappedEngine({"qkv": torch.zeros(16, 4)}, arrange).shards(schema_of(checkpoint()))


def test_a_layout_is_traced_in_inference_mode_too():
    live, tensors = {"qkv": torch.zeros(32, dtype=torch.bfloat16)}, checkpoint()
    with torch.inference_mode():
        write(MappedEngine(live, lambda w: {"qkv": w["q"].t().reshape(-1)}), tensors)
    assert torch.equal(live["qkv"], tensors["q"].t().reshape(-1))


def test_a_module_with_tied_weights_needs_one_rule_for_both():
    module = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4, bias=False)).bfloat16()
    module[1].weight = module[0].weight
    engine, tensors = MappedEngine(module, lambda w: {"0.weight": w["embed"][3:]}), checkpoint()
    write(engine, tensors)
    assert torch.equal(module[1].weight, tensors["embed"][3:])
    assert [shard.name for shard in engine.shards(schema_of(tensors))] == ["embed"]


def test_a_module_whose_state_dict_holds_copies_is_refused(tmp_path):
    module = torch.nn.Linear(2, 2, bias=False)
    module.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=state["weight"].clone()))
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish({"w": torch.ones(2, 2)})
    engine = refit.MappedEngine(module, lambda w: [("weight", w["w"])])
    with refit.subscriber(engine, f"uri={tmp_path}") as subscriber, pytest.raises(refit.WeightsError, match="copies"):
        subscriber.sync()
