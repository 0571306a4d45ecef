# @package _global_
defaults:
  - /engine: vllm

version: null  # hold the engine at this version, and not at the newest
ready_address: null  # HOST:PORT of the readiness probe, GET /ready
