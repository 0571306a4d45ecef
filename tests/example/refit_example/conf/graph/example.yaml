# @package _global_
defaults:
  - override /capture: state_dict
  - override /diff: numpy
  - override /encode: deflate
  - override /checksum: crc32
  - override /upload: http
  - override /index: sqlite
  - override /announce: http
  - override /transfer: http
  - override /install: backup

url: ???       # of `python -m refit_example.server`
database: ???  # the SQLite file that holds the log

branches:
  published: {_target_: refit_example.branches.Published, path: "${database}.journal"}
  installed: {_target_: refit_example.branches.Installed, path: "${database}.journal"}
