defaults:
  - objects@store         # used if there is a uri
  - _self_

_target_: refit.stages.upload.nixl.NixlUpload
patch_share: 0.125        # room for the last delta, as a share of the shard; a larger one is served as full shards
drain_s: 60               # how long a commit waits for readers of the version before; at most half of timeout_s
heartbeat_s: null         # by default a third of control.ttl_s
