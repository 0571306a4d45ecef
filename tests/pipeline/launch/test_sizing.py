import pytest
import torch

from tests.tools.sizing import measure

SHAPES = {"self_attn.q_proj": (256, 256), "self_attn.o_proj": (256, 256), "mlp.up_proj": (1024, 256)}
SHAPES |= {"mlp.gate_proj": (1024, 256), "mlp.down_proj": (256, 1024)}


@pytest.mark.parametrize(("trainer_ranks", "tp"), [(2, 1), (4, 2)])
def test_the_sizing_model_predicts_bytes_and_store_requests(trainer_ranks, tp):
    random = torch.Generator().manual_seed(0)
    layer = {name: (torch.randn(shape, generator=random) * 0.03).bfloat16() for name, shape in SHAPES.items()}
    weights = {f"layers.{n}.{name}.weight": tensor.clone() for n in range(4) for name, tensor in layer.items()}
    deployment, measured = measure(weights, trainer_ranks, tp, "chunk_bytes=131072", sigma=4e-7)
    predicted = deployment.predicted()
    for key, slack in {"writes": 0, "reads": 0, "delta_bytes": 0.2, "read_bytes": 0.2}.items():
        assert predicted[key][0] * (1 - slack) <= measured[key] <= predicted[key][1] * (1 + slack), key
