_target_: refit.stages.install.InPlaceInstall
backend: auto        # numba for host tensors, triton for CUDA and ROCm, torch for any other; or name one
check_base: true     # read all live weights at each stage, to notice drift
check_result: false  # read them all again inside the pause, not only what was written
partial: false       # let a version cover only some of the tensors; the rest are left as they are
