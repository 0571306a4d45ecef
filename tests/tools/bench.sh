#!/usr/bin/env bash
# bash tests/tools/bench.sh VENV [PART...]: measure beside the alternatives; `--help` lists the parts.
set -euo pipefail
venv=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/../.."
if [[ " $* " != *" gpu "* ]]; then # that part needs no other package
  for peer in seaweedfs modelexpress trainers engines region; do
    bash "tests/peers/setup/$peer.sh" "$venv"
  done
fi
exec "$venv/bin/python" -m tests.tools.bench "$@"
