# @package _global_
defaults:
  - /engine: vllm  # or engine=sglang; servers are checked only if engine or engine.url is given

write: true    # try a write and a delete, as a publisher needs; false for a host that only reads
timeout_s: 10  # for each check
