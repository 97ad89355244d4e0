"""The Hugging Face hub. Importing its client takes a good part of a second."""
