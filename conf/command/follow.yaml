# @package _global_
defaults:
  - /engine: vllm  # or engine=sglang; its keys are engine.url, engine.mode, engine.flush and engine.api_key

version: null  # hold the engine at this version, and not at the newest
ready_address: null  # HOST:PORT of the readiness probe, GET /ready
