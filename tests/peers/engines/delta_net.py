"""Plain-torch stand-ins for the CPU kernels of gated delta nets, as in Qwen3-Next and Qwen3.5."""

from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F


def gating(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * F.softplus(a.float() + dt_bias.float()))[None], b.float().sigmoid()[None]


def recur(q, k, v, decay, beta, states, slots, starts):
    out, repeats = torch.zeros_like(v[0]), v.shape[2] // q.shape[2]
    q, k = (F.normalize(each[0].float(), dim=-1).repeat_interleave(repeats, 1) for each in (q, k))
    q = q * q.shape[-1] ** -0.5
    for request, slot in enumerate(slots.tolist()):
        state = states[slot].float()
        for token in range(int(starts[request]), int(starts[request + 1])):
            key, state = k[token][..., None], state * decay[0, token].exp()[:, None, None]
            state = state + key * ((v[0, token].float() - (state * key).sum(1)) * beta[0, token][:, None])[:, None]
            out[token] = (state * q[token][..., None]).sum(1)
        states[slot] = state
    return out


def prefill(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    return recur(query, key, value, g, beta, initial_state, initial_state_indices, cu_seqlens)[None], None


def decode(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_):
    gates = gating(A_log, a, b, dt_bias)
    return recur(q, k, v, *gates, initial_state_source, initial_state_indices, cu_seqlens)[:, None]


def convolve(x, states, weight, bias, activation, slots, *_, **__):
    window = torch.cat([states[slots.long()][..., : weight.shape[1] - 1], x[..., None].to(states.dtype)], -1)
    states[slots.long(), :, : weight.shape[1] - 1] = window[..., 1:]
    y = (window.float() * weight.float()).sum(-1) + (0 if bias is None else bias)
    return (F.silu(y) if activation else y).to(x.dtype)


def install_in_vllm():
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

    ops = import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")
    ops.fused_gdn_gating_cpu, ops.chunk_gated_delta_rule_cpu = gating, prefill
    ops.fused_sigmoid_gating_delta_rule_update_cpu = decode
    causal_conv1d.causal_conv1d_update_cpu_vec = convolve
