_target_: refit.stages.transfer.StoreTransfer
range_bytes: 8388608  # the most that one request fetches
foreign: null
