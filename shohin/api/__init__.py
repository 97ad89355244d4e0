"""The ways in: the Engine, the HTTP server and the command line."""
