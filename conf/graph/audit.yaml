# @package _global_
# Digests and no weights, for `refit check` beside a weight sync of your own. Nothing can be installed from it.
defaults:
  - override /diff: none
  - override /encode: digests
  - override /checksum: digest
  - override /upload: objects
