_target_: refit.stages.upload.SafetensorsUpload
shard_bytes: 4294967296  # of a whole version's files; a larger tensor goes alone
