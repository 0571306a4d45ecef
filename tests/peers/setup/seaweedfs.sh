#!/usr/bin/env bash
# Installs SeaweedFS from conda-forge into .venv-seaweedfs, unless `weed` is there or on PATH.
set -euo pipefail
cd "$(dirname "$0")/../../.."

if command -v weed >/dev/null || [ -x .venv-seaweedfs/bin/weed ]; then
  exit 0
fi
for installer in micromamba mamba conda; do
  if command -v "$installer" >/dev/null; then
    exec "$installer" create --yes --quiet --prefix "$PWD/.venv-seaweedfs" --override-channels -c conda-forge seaweedfs=4.18
  fi
done
echo "SeaweedFS is needed: put its \`weed\` on PATH, or install micromamba or conda and run this again." >&2
exit 1
