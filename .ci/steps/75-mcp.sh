#!/usr/bin/env bash
# The proxy before mcp-server-git, under the official MCP client and under Claude Code.
. "$(dirname "$0")/../lib.sh"

command -v git >/dev/null || debian git
environment mcp-git mcp-server-git
export MCP_SERVER_GIT="$BIN/mcp-server-git"

environment hooks -e ".[test,guard,mcp,claude-agent-sdk]" # which bundles Claude Code
"$BIN/python" -m pytest -q tests/integration/mcp "$@"
