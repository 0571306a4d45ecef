# @package _global_
# Only the elements that changed, from each rank's own shard.
defaults:
  - override /diff: sparse
  - override /encode: planes
  - override /checksum: xxh3
  - override /upload: objects
