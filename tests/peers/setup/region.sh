#!/usr/bin/env bash
# `ip` and `tc` for network namespaces, and VDE's switch and wirefilter, which delay packets on any kernel.
set -euo pipefail

if ! { command -v tc && command -v vde_switch && command -v wirefilter; } >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends iproute2 vde-switch vde-wirefilter
fi
