#!/usr/bin/env bash
# Installs ModelExpress's client into the venv $1, without the GPU loaders that it depends on and refit does not reach.
set -euo pipefail

"$1/bin/uv" pip install --quiet -p "$1/bin/python" -c constraints.txt huggingface-hub pydantic setuptools
"$1/bin/uv" pip install --quiet -p "$1/bin/python" --no-deps modelexpress==0.7.0
