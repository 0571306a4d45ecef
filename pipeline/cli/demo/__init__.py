"""Run a real RL loop, and check at every step that the generators hold exactly the trainer's weights.

    refit demo                                        a small model of our own: no download, server or GPU
    refit demo model=HuggingFaceTB/SmolLM2-135M-Instruct steps=5
    refit demo uri=runs/demo                          keep the history, for inspect, verify and pull
    refit demo trainers=2 tensor_parallel=2           FSDP2 shards to tensor-parallel ranks
    refit demo graph=nixl                             memory to memory; starts its own control plane
    refit demo launcher=ray generators=3              or torchrun, or monarch

The trainer takes policy-gradient steps (AdamW, fp32 masters) on rollouts that bf16 generators sample in other
processes. The reward is the share of digits in the text. A mismatch of one bit fails the command.
"""

from omegaconf import DictConfig


def run(config: DictConfig) -> None:
    from refit.pipeline.cli.demo.command import demo  # so that --help does not load torch

    demo(config)
