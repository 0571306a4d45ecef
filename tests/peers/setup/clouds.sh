#!/usr/bin/env bash
# Installs obstore into the virtual environment $1, and Azurite, Microsoft's emulator, from npm into .venv-azurite.
set -euo pipefail
cd "$(dirname "$0")/../../.."

"$1/bin/uv" pip install --quiet --python "$1/bin/python" -c constraints.txt obstore 'google-auth[requests]'
if [ ! -x .venv-azurite/node_modules/.bin/azurite-blob ]; then
  npm install --silent --no-audit --no-fund --ignore-scripts --prefix .venv-azurite azurite@3.35.0
fi
