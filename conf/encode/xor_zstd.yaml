_target_: refit.stages.encode.XorZstdEncode
level: 1
