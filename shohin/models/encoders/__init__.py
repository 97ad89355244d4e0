"""Models that turn text into a vector or a score, and generate nothing."""
