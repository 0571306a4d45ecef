#!/bin/bash
# Stock vLLM and SGLang, each in a venv of its own (their pins clash) that borrows torch and Refit from the venv $1.
set -euo pipefail
base=$(cd "$1" && pwd)
site() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

engine() {
  local venv=.venv-$1
  shift
  [ -x "$venv/bin/python" ] || "$base/bin/uv" venv -q -p "$base/bin/python" "$venv"
  echo "import site; site.addsitedir('$(site "$base")')" > "$(site "$venv")/base.pth"
  "$base/bin/uv" pip install -q -p "$venv/bin/python" --no-deps -r tests/peers/engines/requirements.txt "$@"
}

engine vllm vllm==0.33.0 xgrammar==0.2.8 compressed-tensors==0.17.0
engine sglang sglang==0.5.23 xgrammar==0.2.7 compressed-tensors==0.18.0 triton==3.9.0 torchvision==0.28.0 \
  distro==1.9.0 easydict==1.15 gguf==0.19.0 interegular==0.3.3 scipy==1.17.1 soundfile==0.14.0
