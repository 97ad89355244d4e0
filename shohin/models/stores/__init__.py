"""The models that are on this machine already: in the Hugging Face cache, in Ollama and in LM Studio."""
