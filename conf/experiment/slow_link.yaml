# @package _global_
# For a publisher behind a slow link: the fewest bytes for each step, and few snapshots.
defaults:
  - override /encode: compact
snapshot:
  every: 256
