import pytest
import torch

from tests.tools.sizing import measure

SHAPES = {"self_attn.q_proj": (256, 256), "self_attn.o_proj": (256, 256), "mlp.up_proj": (1024, 256)}
SHAPES |= {"mlp.gate_proj": (1024, 256), "mlp.down_proj": (256, 1024)}


@pytest.mark.parametrize(
    ("tp", "replicas", "way"), [(1, 1, "direct"), (2, 2, "direct"), (2, 5, "cache"), (2, 2, "relay")]
)
def test_the_sizing_model_predicts_bytes_and_store_requests(tp, replicas, way):
    random = torch.Generator().manual_seed(0)
    layer = {name: (torch.randn(shape, generator=random) * 0.03).bfloat16() for name, shape in SHAPES.items()}
    weights = {f"layers.{n}.{name}.weight": tensor.clone() for n in range(4) for name, tensor in layer.items()}
    deployment, measured = measure(weights, 2, tp, "layout.bands=2", sigma=6e-7, replicas=replicas, way=way)
    assert measured["store_deltas"] == pytest.approx(deployment.store_deltas(replicas, way), rel=0.25)
    predicted = deployment.predicted()
    slacks = {"writes": 0, "delta_bytes": 0.2} | ({"reads": 0, "read_bytes": 0.2} if way == "direct" else {})
    for key, slack in slacks.items():
        assert predicted[key][0] * (1 - slack) <= measured[key] <= predicted[key][1] * (1 + slack), key
