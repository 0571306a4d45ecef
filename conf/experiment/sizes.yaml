# @package _global_
# refit bench experiment=sizes: time and memory as a synthetic model grows. The largest needs about 11 GB of memory.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      size: 25e6,250e6,2500e6
