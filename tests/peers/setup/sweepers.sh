#!/usr/bin/env bash
# Hydra's joblib launcher and Optuna sweeper. They get a folder of their own, because Hydra imports every plug-in
# that it can see, and transformers imports the SciPy that Optuna brings.
set -euo pipefail
"$1/bin/uv" pip install -q -p "$1/bin/python" -c constraints.txt --target .venv-sweepers \
  hydra-joblib-launcher==1.2.0 hydra-optuna-sweeper==1.3.0
