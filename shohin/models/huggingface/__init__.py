"""Hugging Face folders: config.json, safetensors and tokenizer.json. MLX packs are such folders too."""
