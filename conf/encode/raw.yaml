_target_: refit.stages.encode.RawEncode
