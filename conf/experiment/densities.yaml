# @package _global_
# refit bench experiment=densities: from a sparse step to one that changes everything, beside full checkpoints.
compare: [graph=full]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      density: 0.002,0.01,0.04,0.25,1
