_target_: refit.stages.diff.WholeDiff
backend: auto  # numba for host tensors, triton for CUDA and ROCm, torch for any other; or name one
