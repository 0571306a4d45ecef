"""Plain-torch stand-ins for the CPU kernels that vLLM's (CUDA) wheel lacks. Importing this module installs them."""

import torch
import torch.nn.functional as F


def kernel(function):
    setattr(torch.ops._C, function.__name__, function)


@kernel
def init_cpu_memory_env(nodes):
    pass


@kernel
def greedy_argmax(logits):
    return logits.argmax(-1).view(-1)


@kernel
def fused_gumbel_argmax(logits, seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    noise = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=each) for each in generators])
    return (logits - noise.log()).argmax(-1)


@kernel
def get_scheduler_metadata(*_):
    return torch.empty(0)


@kernel
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, block):
    positions = positions[: int(starts[-1])]
    request = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff().long())
    slots[: len(positions)] = table[request, positions // block].long() * block + positions % block


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_):
    block = key_cache.shape[2]
    tokens = (slots >= 0).nonzero()[:, 0]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[slots[tokens] // block, :, slots[tokens] % block] = new[tokens]


@kernel
def cpu_attention_with_kv_cache(
    queries, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, table, softcap, _, sinks, *__
):
    assert causal and alibi is None and not softcap
    block, starts = key_cache.shape[2], starts.tolist()
    for request, length in enumerate(lengths.tolist()):
        low, high = starts[request], starts[request + 1]
        if low == high:
            continue
        blocks, q = table[request, : -(-length // block)].long(), queries[low:high].transpose(0, 1).float()
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (key_cache, value_cache))
        k, v = (each.nan_to_num().repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        mask = torch.ones(high - low, length, dtype=torch.bool).tril(length - (high - low))
        if window > 0:
            mask = mask.triu(length - (high - low) - window + 1)
        scores = (q @ k.transpose(1, 2) * scale).masked_fill(~mask, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(-1, high - low, 1)], -1)
        out[low:high] = (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


@kernel
def mla_decode_kvcache(out, queries, cache, scale, table, lengths):
    for request, length in enumerate(lengths.tolist()):
        latent = cache[table[request, : -(-length // cache.shape[1])].long()].flatten(0, 1)[:length].float()
        out[request] = (queries[request].float() @ latent.T * scale).softmax(-1) @ latent[:, : out.shape[-1]]


@kernel
def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


@kernel
def cpu_fused_moe(out, x, w13, w2, bias13, bias2, weights, experts, skip_weighted, activation, isa):
    assert not skip_weighted
    total = torch.zeros(x.shape, dtype=torch.float32)
    for expert in experts.unique().tolist():
        token, choice = (experts == expert).nonzero(as_tuple=True)
        hidden = F.linear(x[token], w13[expert], None if bias13 is None else bias13[expert])
        if activation == "silu":
            gate, up = hidden.chunk(2, -1)
            hidden = F.silu(gate) * up
        else:  # gpt-oss
            gate, up = hidden[..., ::2].clamp(max=7), hidden[..., 1::2].clamp(-7, 7)
            hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
        result = F.linear(hidden, w2[expert], None if bias2 is None else bias2[expert])
        total.index_add_(0, token, result.float() * weights[token, choice, None])
    out.copy_(total)


# Layers look these up, but do not call them when custom operators are off.
for name in ("gelu_tanh_and_mul", "gelu_and_mul", "silu_and_mul", "gelu_tanh", "activation_lut_bf16", "gelu_quick"):
    setattr(torch.ops._C, name, None)


# The rest serve the standalone CPU model runner.


def spans(slots, starts):
    starts = starts.tolist()
    return [(row, slot, starts[row], starts[row + 1]) for row, slot in enumerate(slots.tolist())]


@kernel
def gather_block_table_cpu(table, out, slots, counts, rows):
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


@kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block, enabled, pad):
    out.fill_(pad)
    for _, slot, low, high in spans(slots, starts) if enabled else ():
        out[low:high] = table[slot, positions[low:high] // block].long() * block + positions[low:high] % block


@kernel
def prepare_prefill_inputs_cpu(inputs, following, slots, starts, tokens, prefill, computed):
    for _, slot, low, high in spans(slots, starts):
        done = int(computed[slot])
        if done < prefill[slot]:
            end = done + high - low
            inputs[low:high] = tokens[slot, done:end]
            following[0, slot] = tokens[slot, end] if end < prefill[slot] else 0


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, low, high in spans(slots, starts):
        lengths[row] = computed[slot] + high - low
        positions[low:high] = torch.arange(high - low) + computed[slot]


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, slots, last, starts, lengths, prefill, *_):
    for row, slot, _, high in spans(slots, starts):
        if lengths[row] > prefill[slot]:
            inputs[high - 1] = last[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


@kernel
def post_update_cpu(slots, computed, last, bins, sampled, counts, rejected, starts, tokens, total):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : counts[row]].tolist():
            last[slot] = tokens[slot, total[slot]] = token
            total[slot] += 1
            if bins is not None and bins.numel():
                bins[slot, token] += 1
        computed[slot] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@kernel
def gumbel_sample_cpu(logits, slots, temperature, seeds, positions, scale, *_):
    chosen = []
    for row, slot, position in zip(logits.float(), slots.tolist(), positions.tolist(), strict=True):
        if heat := float(temperature[slot]):
            generator = torch.Generator().manual_seed((int(seeds[slot]) + position) % 2**63)
            row = (row / heat if scale else row) - torch.empty_like(row).exponential_(generator=generator).log()
        chosen.append(int(row.argmax()))
    return torch.tensor(chosen, dtype=torch.int64)


@kernel
def prepare_mrope_positions_cpu(positions, prefill_positions, deltas, slots, starts, prefill, computed):
    """For text alone, a token's position is the same on every axis."""
    for _, slot, low, high in spans(slots, starts):
        positions[:, low:high] = torch.arange(high - low) + computed[slot]


def block_fp8_kernel():
    """The class of vLLM's CPU kernel for linear layers in block FP8."""
    try:
        from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel as Kernel
    except ImportError:  # before 0.36
        from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel as Kernel
    return Kernel
