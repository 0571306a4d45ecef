"""Tiny training runs under real wrappers, which publish at every moment of a step. These functions run on the ranks."""

import os
import sys
import traceback

import peft
import torch
import torch.distributed as dist
import transformers
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial

import refit
from tests.stages.weights.samples import TOKENS, logits, tiny

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}  # bitsandbytes has blocks of 64
TARGETS = ["q_proj", "down_proj", "lm_head"]
QUANTISED = {
    "qlora": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.float32},
    "qlora, nested": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "qlora, 8 bits": {"load_in_8bit": True},
}


def build(method, checkpoint):
    """A model that trains by `method`."""
    torch.manual_seed(0)
    options = {}
    if method in QUANTISED:
        options = {"quantization_config": transformers.BitsAndBytesConfig(**QUANTISED[method]), "device_map": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **options)
    if method == "float8":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True, pad_inner_dim=True)
        return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "mlp" in name)
    if method == "whole":
        return model
    config = peft.LoraConfig(r=3, target_modules=TARGETS, use_dora=method == "dora", init_lora_weights=False)
    return peft.get_peft_model(model, config)


class Training:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.SGD([value for value in model.parameters() if value.requires_grad], 0.2)

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


class Zero3:
    def __init__(self, model, kept_whole):
        rank = str(dist.get_rank())
        os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
        import deepspeed
        import deepspeed.comm.torch

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would need a compiler
        zero = {"stage": 3, "reduce_bucket_size": 10**5, "stage3_param_persistence_threshold": kept_whole}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
        self.model = deepspeed.initialize(model=model, optimizer=Training(model).optimizer, config=config)[0]
        self.backward, self.step = self.model.backward, self.model.step


def fsdp1(model, each_adapter=True, **options):
    if each_adapter and isinstance(model, peft.PeftModel):
        options["auto_wrap_policy"] = fsdp_auto_wrap_policy(model)
    return Training(FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options))


def fsdp2(model, **options):
    for module in (*(m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"), model):
        fully_shard(module, **options)
    return Training(model)


WRAPPERS = {
    "bare": Training,
    "ddp": lambda model: Training(torch.nn.parallel.DistributedDataParallel(model)),
    "fsdp1": fsdp1,
    "fsdp1, unsharded": lambda model: fsdp1(model, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp1, original parameters": lambda model: fsdp1(model, each_adapter=False, use_orig_params=True),
    "fsdp2": fsdp2,
    "fsdp2, kept gathered": lambda model: fsdp2(model, reshard_after_forward=False),
    "zero3": lambda model: Zero3(model, kept_whole=100),
}


def memory(model):
    """The bytes behind every tensor that the modules hold in any way, found without Refit's help."""
    found = []
    for module in model.modules():
        values = [*vars(module).values(), *module._parameters.values(), *module._buffers.values()]
        for value in filter(torch.is_tensor, values):
            for part in (value, getattr(value, "ds_tensor", None), getattr(value, "_local_shard", None)):
                part = part._local_tensor if isinstance(part, DTensor) else part
                if part is not None:
                    storage = getattr(part, "_tensor", part).untyped_storage()
                    found.append(torch.empty(0, dtype=torch.uint8).set_(storage).clone().numpy().tobytes())
    return found


def run(wrapper, method, checkpoint, uri):
    """For each moment: the generator's logits, the trainer's, whether publishing wrote, and its collectives."""
    model, generator = build(method, checkpoint), tiny(seed=1, **SIZES)
    for module in model.modules() if wrapper != "bare" else ():
        # To evaluate on some CPUs, bitsandbytes repacks a weight, and a sharded trainer then loses the repacked copy.
        module.support_avx512bf16_for_cpu = False
    training = WRAPPERS[wrapper](model)
    seen = {}
    with (
        refit.publisher(f"uri={uri}", "timeout_s=30", "workers=0") as publisher,
        refit.subscriber(generator, f"uri={uri}", "workers=0", group=refit.ALONE) as subscriber,
    ):

        def publish(moment):
            before, calls = memory(training.model), dist.group.WORLD._get_sequence_number_for_group()
            subscriber.sync(publisher.publish(training.model).version)
            calls = dist.group.WORLD._get_sequence_number_for_group() - calls
            seen[moment] = {"served": logits(generator), "wrote": memory(training.model) != before, "calls": calls}

        publish("start")
        training.model.train()
        output = training.model(input_ids=TOKENS, labels=TOKENS)
        publish("forward")
        training.backward(output.loss)
        publish("backward")
        training.step()
        publish("step")
        training.model.eval()
        evaluated = logits(training.model)
        publish("evaluation")
    for moment, facts in seen.items():
        facts["trained"] = evaluated if moment in ("step", "evaluation") else output.logits.detach()
    return seen


def run_all(cases, checkpoint, folder):
    """Each case's result, or its traceback. They share processes because importing takes longer than training."""
    results = {}
    for number, case in enumerate(cases):
        try:
            results[case] = run(*case, checkpoint, folder / str(number))
        except Exception:
            results[case] = traceback.format_exc()
            traceback.print_exc()  # if only this rank failed, the ranks fall out of step and return nothing
    return results


def zero3_by_other_routes(checkpoint, folder):
    """The refusals of a partitioned model's tensors, and one rank's version of the gathered model."""
    engine = Zero3(build("whole", checkpoint), kept_whole=100).model
    import deepspeed

    refusals = []
    with refit.publisher(f"uri={folder / 'refused'}") as publisher:
        for weights in (engine.state_dict(), dict(engine.named_parameters()), iter(engine.state_dict().items())):
            try:
                publisher.publish(weights)
            except refit.WeightsError as error:
                refusals.append(str(error))
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        if dist.get_rank() == 0:
            with refit.publisher(f"uri={folder / 'gathered'}", group=refit.ALONE) as publisher:
                publisher.publish(engine)
    return refusals


def with_a_partial_counter(uri):
    """Each rank's own count of routed tokens is a Partial DTensor, which cannot be published."""
    model = tiny()
    counts = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (dist.get_world_size(),)), [Partial()])
    model.register_buffer("tokens_per_expert", counts)
    with refit.publisher(f"uri={uri}", "capture.exclude=[tokens_per_expert]") as publisher:
        publisher.publish(model)


def sharded_adapter(wrapper, checkpoint, uri):
    with refit.publisher(f"uri={uri}", "capture=adapter") as publisher:
        publisher.publish(WRAPPERS[wrapper](build("lora", checkpoint)).model)


def quantised_checkpoint(checkpoint, folder):
    """The logits of an adapter on a base that was saved quantised, and the refusal of that base as a generator."""
    build("qlora, nested", checkpoint).unload().save_pretrained(folder / "quantised")
    model = build("lora", folder / "quantised").train()
    with refit.publisher(f"uri={folder / 'run'}") as publisher:
        publisher.publish(model)
    outputs = logits(model)
    try:
        with refit.subscriber(model.unload(), f"uri={folder / 'run'}") as subscriber:
            subscriber.sync()
    except refit.WeightsError as error:
        return outputs, str(error)
    return outputs, None
