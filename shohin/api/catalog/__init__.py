"""The models of a server: what they are called, and which of them are in memory."""
