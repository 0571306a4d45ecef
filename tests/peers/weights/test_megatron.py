"""The real Megatron-Core on gloo. Its own forward pass is the reference: a round trip would hide a wrong mapping."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from safetensors.torch import load_file

import refit
from refit.stages.capture import Fp8Capture, MegatronCapture, QuantizedCapture
from refit.stages.engines.folder import FolderEngine
from tests.stages.weights.ranks import on_ranks
from tests.stages.weights.samples import TOKENS, assemble, bits, drain, logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore")


class PlainAttention(torch.nn.Module):
    """Megatron has latent attention's core, which holds no weights, only through Transformer Engine."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=self.scale)
        return attended.permute(2, 0, 1, 3).flatten(2)


def build(tp=1, pp=1, ep=1, tied=False, chunks=None, **changes):
    """This rank's pipeline chunks of a model like `tiny()`, with the vocabulary padded from 37 to 56."""
    # Megatron asks for a CUDA device and its random state even where it builds on the CPU.
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    moe_utils.te_general_gemm = None  # left undefined without Transformer Engine
    multi_latent_attention.TELinear = type("Absent", (), {})  # and this is left None
    tensor_parallel.get_cuda_rng_tracker().fork = nullcontext
    torch.compiler.set_stance("force_eager")
    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "virtual_pipeline_model_parallel_size": chunks,
    }
    parallel_state.initialize_model_parallel(**sizes)
    torch.manual_seed(0)
    config = (MLATransformerConfig if "kv_lora_rank" in changes else TransformerConfig)(
        **{"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "num_query_groups": 2} | sizes | changes,
        ffn_hidden_size=24,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        init_method_std=0.3,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    kinds = {"qk_layernorm": config.qk_layernorm, "multi_latent_attention": config.multi_latent_attention}
    spec = get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm", **kinds)
    if config.multi_latent_attention:
        spec.submodules.self_attention.submodules.core_attention = PlainAttention
    models = []
    for stage in range(chunks) if chunks else [None]:
        torch.manual_seed(10 * (stage or 0) + parallel_state.get_pipeline_model_parallel_rank())
        ends = {
            "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=not chunks, vp_stage=stage),
            "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=not chunks, vp_stage=stage),
        }
        options = {
            "position_embedding_type": "rope",
            "parallel_output": False,
            "share_embeddings_and_output_weights": tied,
        }
        models.append(GPTModel(config, spec, 56, 16, vp_stage=stage, **ends, **options).eval())
    return models


def train(models):
    """Give every tensor values of its own, keeping replicas equal."""
    for name, parameter in (pair for model in models for pair in model.named_parameters()):
        own = parameter.ndim == 2 and "router" not in name and "gate_weight" not in name
        if not own:
            parameter.detach().add_(
                torch.randn(parameter.shape, generator=torch.Generator().manual_seed(sum(name.encode()))) / 4
            )
        elif "local_experts" in name:
            parameter.detach().mul_(1 + dist.get_rank() / 8)


def forward(models):
    """The logits on the last pipeline stage, and None on the others."""
    before, after = (
        parallel_state.get_pipeline_model_parallel_prev_rank(),
        parallel_state.get_pipeline_model_parallel_next_rank(),
    )
    for model in models:
        if not model.pre_process:
            hidden = torch.empty(6, 1, 16)
            dist.recv(hidden, before)
            model.set_input_tensor(hidden)
        with torch.no_grad():
            output = model(TOKENS, torch.arange(6)[None], torch.ones(1, 1, 6, 6, dtype=torch.bool).triu(1))
        if model.post_process:
            return output[..., :37]
        dist.send(output.contiguous(), after)
    return None


def publish(uri, files, settings):
    models = build(**settings)
    with refit.publisher(f"uri={uri}", "capture=megatron", f"capture.files={files}") as publisher:
        publisher.publish(models)
        train(models)
        publisher.publish(models)
    return forward(models), [shard.name for shard in drain(MegatronCapture(files=files)(models))]


MOE = {"num_moe_experts": 4}
LATENT = {"kv_lora_rank": 8, "qk_head_dim": 6, "qk_pos_emb_head_dim": 4, "v_head_dim": 2, "rope_type": "rope"}
LATENT |= {"num_query_groups": 4, "qk_layernorm": True}
DEEPSEEK = {"kv_lora_rank": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 2}
DEEPSEEK |= {"first_k_dense_replace": 2}
CASES = {
    "tensor and pipeline, tied": (
        4,
        {"tp": 2, "pp": 2, "tied": True, "qk_layernorm": True},
        "qwen3",
        {"tie_word_embeddings": True},
    ),
    "more ranks than key heads": (4, {"tp": 4, "add_qkv_bias": True}, "qwen2", {}),
    "virtual pipeline": (2, {"pp": 2, "chunks": 2, "num_layers": 4}, "llama", {"num_hidden_layers": 4}),
    "experts": (
        2,
        MOE | {"ep": 2, "qk_layernorm": True},
        "qwen3_moe",
        {"num_experts": 4, "moe_intermediate_size": 24, "norm_topk_prob": True},
    ),
    "latent attention": (2, LATENT | {"tp": 2, "q_lora_rank": 12}, "deepseek_v3", DEEPSEEK | {"q_lora_rank": 12}),
    "latent keys only": (2, LATENT | {"tp": 2, "q_lora_rank": None}, "deepseek_v3", DEEPSEEK | {"q_lora_rank": None}),
    "interleaved rotary": (2, {"tp": 2, "add_qkv_bias": True, "rotary_interleaved": True}, "glm", {}),
    "gated attention": (
        2,
        {"tp": 2, "attention_output_gate": True, "qk_layernorm": True},
        "qwen3_next",
        {"layer_types": ["full_attention"] * 2, "mlp_only_layers": [0, 1]},
    ),
    "sliced experts": (2, MOE | {"tp": 2}, "mixtral", {"rope_theta": 10000.0, "rms_norm_eps": 1e-6}),
    "shared expert": (
        2,
        MOE | {"tp": 2, "add_qkv_bias": True, "moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True},
        "qwen2_moe",
        {"shared_expert_intermediate_size": 8},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_transformers_generator_computes_what_megatron_does(case, tmp_path):
    size, settings, kind, changes = CASES[case]
    generator = tiny(kind, **changes)
    generator.save_pretrained(tmp_path / "files")
    outputs = on_ranks(size, publish, tmp_path / "store", tmp_path / "files", settings)
    with refit.subscriber(generator, f"uri={tmp_path / 'store'}") as subscriber:
        assert subscriber.sync().version == "v2"
    names = [name for _, held in outputs for name in held]
    torch.testing.assert_close(logits(generator), outputs[-1][0], atol=1e-4, rtol=1e-4)
    assert set(names) == set(load_file(tmp_path / "files" / "model.safetensors"))


QUANTISED = {
    "fp8": ["capture=megatron_fp8", "capture.block=[16,8]"],
    "int4": ["capture=megatron_quantized", "capture.scheme=W4A16", "capture.group_size=8"],
}


def publish_quantised_too(folder):
    models = build(tp=2, pp=2, **MOE)
    train(models)
    for name, settings in (("dense", ["capture=megatron"]), *QUANTISED.items()):
        with refit.publisher(f"uri={folder / name}", f"capture.files={folder / 'files'}", *settings) as publisher:
            publisher.publish(models)


def test_megatrons_shards_are_quantised_as_the_whole_checkpoint_is(tmp_path):
    """Tensor parallelism cuts the 24 rows of an expert at 12, inside a block, a group and a packed word."""
    tiny("mixtral").save_pretrained(tmp_path / "files")
    on_ranks(4, publish_quantised_too, tmp_path)
    for name in ("dense", *QUANTISED):
        with refit.subscriber(FolderEngine(tmp_path / f"pulled-{name}"), f"uri={tmp_path / name}") as subscriber:
            subscriber.sync()
    expected = Fp8Capture(block=(16, 8))(tmp_path / "pulled-dense")
    quantised = load_file(tmp_path / "pulled-fp8" / "model.safetensors")
    assert bits(quantised) == bits(assemble(drain(expected)))
    assert quantised["model.layers.1.block_sparse_moe.experts.3.w1.weight"].dtype == torch.float8_e4m3fn
    assert (tmp_path / "pulled-fp8" / "config.json").read_bytes() == expected.files["config.json"]
    expected = QuantizedCapture(scheme="W4A16", group_size=8)(tmp_path / "pulled-dense")
    assert bits(load_file(tmp_path / "pulled-int4" / "model.safetensors")) == bits(assemble(drain(expected)))


def publish_before_the_gather(uri):
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.synchronize = mock.MagicMock()
    (model,) = build()
    overlapping = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(**overlapping), model)
    expected = {name: 2 * tensor for name, tensor in assemble(drain(MegatronCapture()(model))).items()}
    for bucket in (bucket for buffer in wrapped.buffers for bucket in buffer.buckets):
        bucket.param_data.chunk(2)[dist.get_rank()].mul_(2)  # as the distributed optimizer leaves a step
    alone = refit.publisher(f"{uri}-alone", "capture=megatron", group=refit.ALONE)
    with alone, pytest.raises(refit.WeightsError, match="start_param_sync"):
        alone.publish(wrapped)
    with refit.publisher(uri, "capture=megatron") as publisher:
        publisher.publish(wrapped)
    assert not any(group.param_gather_dispatched for group in wrapped.bucket_groups)
    return expected


def test_a_gather_that_megatron_has_deferred_is_made_first(tmp_path):
    expected, _ = on_ranks(2, publish_before_the_gather, uri := f"uri={tmp_path / 'run'}")
    served = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    with refit.subscriber(served, uri) as subscriber:
        subscriber.sync()
    assert bits(served) == bits(expected)


def router_biases():
    routing = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    (model,) = build(**MOE, **routing)
    bias = model.decoder.layers[0].mlp.router.expert_bias.copy_(4 + 0.001 * torch.arange(4))
    return assemble(drain(MegatronCapture("bfloat16")(model)))["model.layers.0.mlp.gate.e_score_correction_bias"], bias


def test_a_cast_leaves_the_routers_bias_exact():
    ((published, trained),) = on_ranks(1, router_biases)
    assert bits({"bias": published}) == bits({"bias": trained})


def export_rows(tp):
    (model,) = build(tp=tp, kv_channels=2)
    weight = model.decoder.layers[0].self_attention.linear_qkv.weight.detach()
    weight.copy_((torch.arange(len(weight)) + dist.get_rank() * len(weight))[:, None])
    model.config.bf16 = True
    return drain(MegatronCapture(include="*.0.self_attn.[qkv]_proj.*")(Float16Module(model.config, model)))


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_rows_interleaved_by_query_group_are_sorted_out(tp):
    tensors = assemble(shard for rank in on_ranks(tp, export_rows, tp) for shard in rank)
    assert {name.split(".")[-2]: tensor[:, 0].tolist() for name, tensor in tensors.items()} == {
        "q_proj": [0, 1, 2, 3, 8, 9, 10, 11],
        "k_proj": [4, 5, 12, 13],
        "v_proj": [6, 7, 14, 15],
    }


def refusals():
    (model,) = build()
    model.value_head = torch.nn.Linear(16, 1, bias=False)
    with pytest.raises(refit.RefitError, match=r"no checkpoint name for 'value_head\.weight'"):
        MegatronCapture()(model)
    names = {shard.name for shard in drain(MegatronCapture(exclude="value_head.*")(model))}
    with pytest.raises(refit.RefitError, match="vocabulary is 57"):
        MegatronCapture(vocab_size=57)(model)
    with pytest.raises(refit.RefitError, match="got a LlamaForCausalLM"):
        MegatronCapture()(tiny())
    model.config.rotary_interleaved = True
    with pytest.raises(refit.RefitError, match="rotary_interleaved"):
        MegatronCapture()(model)
    return names


def test_what_has_no_mapping_is_refused_by_name():
    assert on_ranks(1, refusals) == [set(tiny().state_dict())]
