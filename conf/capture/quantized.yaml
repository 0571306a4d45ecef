defaults: [default, _self_]

_target_: refit.stages.capture.QuantizedCapture
scheme: null  # a preset of compressed-tensors: W4A16, NVFP4A16, MXFP4A16, MXFP8A16, FP8_DYNAMIC, ...
like: null  # in place of a scheme: a quantised checkpoint, whose formats and calibration are followed
group_size: null  # for an integer scheme: the columns that share a scale, if not the preset's 128
quantize: ["*_proj.weight", "*_proj_with_mqa.weight", "*.w[123].weight", "*.experts.*_proj"]  # less `keep`
