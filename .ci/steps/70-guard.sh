#!/usr/bin/env bash
# The judge against a real model: SmolLM2-135M-Instruct on llama.cpp's server. Needs micromamba.
. "$(dirname "$0")/../lib.sh"

export LLAMA_SERVER="$CACHE/llama/bin/llama-server" JUDGE_GGUF="$CACHE/smollm2-135m.gguf"
[ -x "$LLAMA_SERVER" ] ||
  nice micromamba create --quiet --yes --override-channels --channel conda-forge \
    --prefix "$CACHE/llama" 'llama.cpp=*=cpu*'
if [ ! -f "$JUDGE_GGUF" ]; then
  environment judge gguf huggingface_hub safetensors
  HF_HUB_DISABLE_TELEMETRY=1 nice "$BIN/python" tests/integration/guard/make_model.py "$JUDGE_GGUF"
fi

environment core -e ".[all,test]"
"$BIN/python" -m pytest -q tests/integration/guard "$@"
