_target_: refit.stages.transfer.StoreTransfer
range_bytes: 8388608  # the most that one request fetches
foreign:  # reads what ModelExpress or slime wrote, where the store has no log of ours; null turns that off
  _target_: refit.stages.backends.foreign.history.ForeignHistory
  _partial_: true
  seed_version: null  # the id of seed= in such a history, if it is neither number 0 nor on its server
