# Through a ModelExpress server (or `refit serve`) at control.address. Publish with graph=xor_delta or graph=full.
_target_: refit.stages.announce.modelexpress.ModelExpressAnnounce
model: null  # the model_name that its generators use; by default that of the base's record, else `run`
interval_s: 0.1  # between a waiting generator's looks at the store
