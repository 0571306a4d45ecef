# @package _global_
# For a publisher behind a slow link: the fewest bytes for each step.
defaults:
  - override /encode: compact
