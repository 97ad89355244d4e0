"""Tool calls: how a model is told of tools, what it may then write, and what its text means."""
