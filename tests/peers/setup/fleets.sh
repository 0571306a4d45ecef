#!/usr/bin/env bash
# Monarch and Ray.
set -euo pipefail
"$1/bin/uv" pip install -q -p "$1/bin/python" -c constraints.txt torchmonarch==0.7.0 ray==2.61.0
