_target_: refit.stages.encode.digests.DigestsEncode
