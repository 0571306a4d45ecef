_target_: refit.stages.audit.DigestsEncode
