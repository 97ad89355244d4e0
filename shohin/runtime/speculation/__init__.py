"""Guessing tokens for the target to check, and deciding when that pays."""
