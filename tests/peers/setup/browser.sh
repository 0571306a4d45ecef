#!/usr/bin/env bash
# Debian's Chromium with its driver and a font, and Selenium in the virtual environment $1.
set -euo pipefail
cd "$(dirname "$0")/../../.."

"$1/bin/uv" pip install --quiet --python "$1/bin/python" -c constraints.txt selenium
if ! { command -v chromium && command -v chromedriver; } >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends chromium chromium-driver fonts-dejavu-core
fi
