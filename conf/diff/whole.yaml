_target_: refit.stages.diff.WholeDiff
