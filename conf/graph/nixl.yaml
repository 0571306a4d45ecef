# @package _global_
# Memory to memory: generators read full shards from the trainer or from each other. It needs control.address.
# Add `diff=sparse encode=planes` for deltas, and a uri to keep versions in a store as well.
defaults:
  - override /diff: whole
  - override /encode: raw
  - override /checksum: xxh3
  - override /upload: nixl
  - override /announce: grpc
  - override /transfer: nixl
