# @package _global_
defaults:
  - /engine: vllm  # or engine=sglang; with engine.url, it names running servers to check

checkpoint: null  # a folder, a file of weights, or a hub id
version: null     # to compare with; by default the newest
json: false       # print the report as JSON
