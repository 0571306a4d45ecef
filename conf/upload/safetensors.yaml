_target_: refit.stages.upload.SafetensorsUpload
shard_bytes: 4294967296  # the size of a full version's files; a larger tensor gets a file of its own
