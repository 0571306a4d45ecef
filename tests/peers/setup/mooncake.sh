#!/usr/bin/env bash
# Mooncake's client and master, the system library that they load, and `ip` for tests in network namespaces.
set -euo pipefail

missing=()
"$1/bin/python" -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")' 2>/dev/null || missing+=(libibverbs1)
command -v ip >/dev/null || missing+=(iproute2)
if [ ${#missing[@]} -gt 0 ]; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq "${missing[@]}"
fi
"$1/bin/uv" pip install -q -p "$1/bin/python" -c constraints.txt mooncake-transfer-engine-non-cuda==0.3.13.post1
