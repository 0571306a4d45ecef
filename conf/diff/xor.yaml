_target_: refit.stages.diff.XorDiff
base: host  # or device
