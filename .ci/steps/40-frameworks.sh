#!/usr/bin/env bash
# Every agent framework, really run. CrewAI's pins need an environment of its own.
. "$(dirname "$0")/../lib.sh"

others=()
for file in tests/frameworks/requirements/*.txt; do
  [ "$(basename "$file")" = crewai.txt ] || others+=(-r "$file")
done
extras=openai-agents,langchain,langgraph,pydantic-ai,autogen,llamaindex,adk,agent-framework
extras+=,strands,agno,claude-agent-sdk,mcp,bedrock

environment crewai -e ".[test,guard,crewai]" witness-log \
  -r tests/frameworks/requirements/crewai.txt
crewai="$BIN"
environment frameworks -e ".[test,guard,$extras]" witness-log "${others[@]}"

# The conformance suite picks the drivers that belong to the environment that it runs in.
conformance=tests/frameworks/test_conformance.py
crewai_tests=(tests/frameworks/test_*crewai*.py)
"$BIN/python" -m pytest -q -p no:cacheprovider "$conformance" &
suite=$!
status=0
"$crewai/python" -m pytest -q "$conformance" "${crewai_tests[@]}" || status=1
"$BIN/python" -m pytest -q tests/frameworks --ignore "$conformance" --ignore-glob "*test_*crewai*.py" || status=1
"$BIN/python" -m benchmarks.frameworks --quick || status=1
wait "$suite" || status=1
exit "$status"
