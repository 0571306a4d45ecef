# @package _global_
# refit bench experiment=threads: how many threads pay on this machine.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      workers: 1,2,4,8
