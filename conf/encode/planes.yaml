_target_: refit.stages.encode.PlanesEncode
compression: zstd  # or lz4, or none
level: 1
