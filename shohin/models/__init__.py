"""From files to networks, tokenizers and chat templates."""
