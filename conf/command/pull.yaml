# @package _global_
out: null      # the folder; it needs room for two copies of the model
version: null  # by default the newest; a named one is waited for, up to timeout_s
follow: false  # go on to each new version
weights: true  # false fetches only the config and the tokenizer
