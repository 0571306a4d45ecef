"""Measure a configuration between two processes, check every bit, and save the results as Parquet.

    refit bench                                         a synthetic model at 1% changed: no download or server
    refit bench model=HuggingFaceTB/SmolLM2-135M-Instruct uri=s3://bucket/scratch
    refit bench "compare=['graph=xor_delta','graph=full']"     several configurations, step by step in one run
    refit bench --multirun density=0.002,0.01,0.25,1 workers=1,2
    refit bench workload=pair before=ckpt/step-100 after=ckpt/step-101
    refit bench workload=history history_uri=runs/a link_mbps=100 "compare=['encode=compact']"
    refit bench suite=ranks                             or planning, watchers, nixl

Times are medians, shown beside an in-memory copy of the model on the same threads. With a uri, the benchmark works in
a new folder under it, and removes that folder afterwards.
"""

from omegaconf import DictConfig


def run(config: DictConfig) -> float | None:
    from refit.pipeline.cli.bench.command import bench  # so that --help does not load torch

    return bench(config)
