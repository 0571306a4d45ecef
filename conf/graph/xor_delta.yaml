# @package _global_
# ModelExpress's format: each changed tensor XOR its base, under zstd.
defaults:
  - override /diff: xor
  - override /encode: xor_zstd
  - override /checksum: adler32
  - override /upload: safetensors
