_target_: refit.stages.audit.NoDiff  # only with encode=digests
