# Lossy, for experiments: generators get only the largest changes of each step, and the rest later.
defaults:
  - default@inner  # the capture that it wraps; its keys are capture.inner.dtype and so on
  - _self_

_target_: refit.stages.capture.topk.TopKCapture
share: 0.01  # of each shard's elements, at each step
