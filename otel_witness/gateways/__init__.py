"""Ways in from other processes: OTLP, MCP and coding agents. They only translate."""
