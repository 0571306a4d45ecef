_target_: refit.stages.index.LogIndex
