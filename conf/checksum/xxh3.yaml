_target_: refit.stages.checksum.Xxh3Checksum
