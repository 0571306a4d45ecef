defaults: [fp8, megatron, _self_]

_target_: refit.stages.capture.MegatronFp8Capture
