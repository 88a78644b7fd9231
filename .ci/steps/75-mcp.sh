#!/usr/bin/env bash
# The proxy between the official MCP client and mcp-server-git, which keeps its own pins.
. "$(dirname "$0")/../lib.sh"

command -v git >/dev/null || debian git
environment mcp-git mcp-server-git
export MCP_SERVER_GIT="$BIN/mcp-server-git"

environment core -e ".[all,test]"
"$BIN/python" -m pytest -q tests/integration/mcp "$@"
