_target_: refit.stages.diff.NoDiff  # only with encode=digests
