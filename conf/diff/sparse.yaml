_target_: refit.stages.diff.SparseDiff
base: host  # or device: a second copy of the shard there, so that only the changes cross
backend: auto  # numba for host tensors, triton for CUDA and ROCm, torch for any other; or name one
