defaults: [quantized, megatron, _self_]

_target_: refit.stages.capture.MegatronQuantizedCapture
