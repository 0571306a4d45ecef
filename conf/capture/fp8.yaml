defaults: [default, _self_]

_target_: refit.stages.capture.Fp8Capture
block: [128, 128]  # rows and columns that share one scale
quantize: ["*_proj.weight", "*_proj_with_mqa.weight", "*.w[123].weight"]  # less those that match `keep`
