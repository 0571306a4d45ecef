defaults: [default, _self_]

_target_: refit.stages.capture.Fp8Capture
block: [128, 128]  # rows and columns that share one scale
quantize: ["*_proj.weight", "*_proj_with_mqa.weight", "*.w[123].weight", "*.experts.*_proj"]  # less `keep`
scales: null  # power_of_two or float; null takes the first for a new history, and keeps an existing one's
backend: auto  # or numba, torch or triton; all give the same bits
