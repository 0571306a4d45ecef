_target_: refit.stages.encode.DigestsEncode
