# @package _global_
defaults:
  - /engine: vllm  # or engine=sglang; its keys are engine.url, engine.mode, engine.flush and engine.api_key

version: null  # hold the engine at this version, and not at the newest
every: null  # only every Nth version, as for a teacher or an evaluator
ready_address: null  # HOST:PORT of the pages GET /ready, /live and /servers
max_stale_s: 600  # how long a server stays ready on its verified version while newer ones fail; null is for ever
max_paused: 1  # how many of the servers in engine.url may be paused at once
adapter: null  # follow a history of LoRA adapters, and serve it under this name
adapter_dir: null  # where adapters are put for the servers to load; they must see it under the same path
