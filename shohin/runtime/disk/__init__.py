"""Exact pages and checkpoints in files, so that a prompt outlives its engine."""
