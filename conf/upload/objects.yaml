_target_: refit.stages.upload.ObjectsUpload
object_bytes: 67108864
