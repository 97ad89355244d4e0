"""The synchronous logic that the actors own. Nothing here needs an event loop."""
