_target_: refit.stages.checksum.DigestChecksum
