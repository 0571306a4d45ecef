#!/usr/bin/env bash
# The training frameworks. $1 is the venv, and $2 says which release of TRL: newest, oldest or index.
set -euo pipefail
uv=("$1/bin/uv" pip install -q -p "$1/bin/python")
pinned=("${uv[@]}" -c constraints.txt)

"${pinned[@]}" trl ray fastapi uvicorn orjson importlib-metadata
case ${2:-newest} in
  oldest) "${uv[@]}" --no-deps trl==1.16.0 ;;
  index) "${uv[@]}" --no-deps --upgrade trl ;;
esac

# verl gets just what its checkpoint engines import, because its own pins would change transformers and packaging.
"${pinned[@]}" --no-deps verl==0.9.1 tensordict==0.10.0 pyvers==0.1.0 codetiming==1.4.0 torchdata==0.11.0

# transformers, PEFT and accelerate import these wherever they find them, which would slow every other test and the
# engines. So they go in a folder that only their own tests put on the path.
"${pinned[@]}" --no-deps --target "$1/trainer-packages" bitsandbytes==0.50.2 torchao==0.18.0 deepspeed==0.20.3 \
  einops==0.8.2 hjson==3.1.0 ninja==1.13.2 py-cpuinfo==9.0.0
