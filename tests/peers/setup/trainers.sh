#!/usr/bin/env bash
# TRL, and verl with just what its checkpoint engines import: its own pins would change transformers and packaging.
set -euo pipefail
install=("$1/bin/uv" pip install -q -p "$1/bin/python" -c constraints.txt)
"${install[@]}" trl==1.16.0 ray==2.61.0 fastapi uvicorn orjson importlib-metadata
"${install[@]}" --no-deps verl==0.9.1 tensordict==0.10.0 pyvers==0.1.0 codetiming==1.4.0 torchdata==0.11.0
