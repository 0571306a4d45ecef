_target_: refit.stages.capture.Capture
dtype: null  # cast floating-point tensors to this before the diff: bfloat16, float16, float32 or float64
keep: []  # patterns of names that the cast leaves exact
include: []  # patterns of the names to publish; all, if empty
exclude: []  # patterns of names to leave out
files: null  # a folder or hub id whose config and tokenizer are published with the weights
nonfinite: refuse  # refuse, warn or allow: for elements that have become NaN or infinite
