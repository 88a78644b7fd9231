"""Reads evidence: verifies it and answers questions about it. Never imports the writer's side."""
