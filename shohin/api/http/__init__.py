"""The OpenAI-compatible server. Only `settings` is light enough to import before it is needed."""
