defaults: [default, _self_]

_target_: refit.stages.capture.MegatronCapture
vocab_size: null  # without Megatron's padding; null takes it from the config in `files`
