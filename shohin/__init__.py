"""A fast runtime for sub-2-bit language models."""
