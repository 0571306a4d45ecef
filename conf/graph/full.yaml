# @package _global_
# A plain Hugging Face checkpoint at every version.
defaults:
  - override /diff: whole
  - override /encode: raw
  - override /checksum: adler32
  - override /upload: safetensors
