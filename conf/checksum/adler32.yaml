_target_: refit.stages.checksum.Adler32Checksum
