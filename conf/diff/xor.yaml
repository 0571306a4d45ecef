_target_: refit.stages.diff.XorDiff
base: host  # or device
backend: auto  # numba for host tensors, triton for CUDA and ROCm, torch for any other; or name one
