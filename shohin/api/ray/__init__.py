"""Replicas on Ray Serve. Importing this package, `settings` or `affinity` does not import Ray."""
