#!/bin/sh
# Installs otel-witness into .venv, records an agent that knows nothing of it, and verifies the record.
set -eu
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/pip install --quiet --editable '.[test,pydantic-ai]'
PATH="$PWD/.venv/bin:$PATH"

OTEL_WITNESS_HOME="$(mktemp -d)"
export OTEL_WITNESS_HOME
otel-witness run --service shop -- python examples/support_agent.py
echo
otel-witness show --tree
echo
otel-witness verify
echo
echo "The evidence is in $OTEL_WITNESS_HOME. Look further with: .venv/bin/otel-witness show --home $OTEL_WITNESS_HOME"
