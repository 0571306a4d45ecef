#!/bin/bash
# Megatron-Core, which builds its models on a CPU without Transformer Engine.
set -euo pipefail
"$1/bin/uv" pip install -q -p "$1/bin/python" -c constraints.txt megatron-core==0.16.1
