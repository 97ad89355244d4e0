"""GGUF files. The `gguf` package cannot stand in: it refuses any file with a ternary Bonsai tensor."""
