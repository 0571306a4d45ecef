#!/bin/bash
# Stock vLLM and SGLang, each in a venv of its own (their pins clash) that borrows torch and Refit from the venv $1.
# $2 chooses the releases: newest (of those that Refit supports), oldest, or index (whatever the package index has).
set -euo pipefail
base=$(cd "$1" && pwd)
releases=${2:-newest}
site() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

engine() {
  local venv=.venv-$1
  [ "$releases" = newest ] || venv+=-$releases
  shift
  [ -x "$venv/bin/python" ] || "$base/bin/uv" venv -q -p "$base/bin/python" "$venv"
  echo "import site; site.addsitedir('$(site "$base")')" > "$(site "$venv")/base.pth"
  "$base/bin/uv" pip install -q -p "$venv/bin/python" --no-deps -r tests/peers/engines/requirements.txt "$@"
  mkdir -p "$venv/flashinfer"
  cp "$flashinfer"/flashinfer/{utils.py,fused_moe/core.py} "$venv/flashinfer"
}

case $releases in
  newest)
    vllm=(vllm==0.36.0 xgrammar==0.2.9 compressed-tensors==0.20.1 meteorjson==3.13.0)
    sglang=(sglang==1.0.1 xgrammar==0.2.9 compressed-tensors==0.18.0 meteorjson==3.13.0) ;;
  oldest)
    vllm=(vllm==0.33.0 xgrammar==0.2.8 compressed-tensors==0.17.0)
    sglang=(sglang==0.5.23 xgrammar==0.2.7 compressed-tensors==0.18.0) ;;
  index)
    vllm=(--upgrade vllm xgrammar compressed-tensors meteorjson)
    sglang=(--upgrade sglang xgrammar compressed-tensors meteorjson) ;;
  *) echo "RELEASES is '$releases', but must be newest, oldest or index." >&2; exit 2 ;;
esac

# The tests run the index arithmetic of two of FlashInfer's files. An engine that found the package would want CUDA.
flashinfer=$(mktemp -d)
trap 'rm -rf "$flashinfer"' EXIT
"$base/bin/uv" pip install -q -p "$base/bin/python" --no-deps --target "$flashinfer" flashinfer-python==0.7.6.post1

engine vllm "${vllm[@]}" torchvision==0.28.0
engine sglang "${sglang[@]}" triton==3.9.0 torchvision==0.28.0 \
  distro==1.9.0 easydict==1.15 gguf==0.19.0 interegular==0.3.3 scipy==1.17.1 soundfile==0.14.0
