"""Embedding and reranking: from text to inputs, through batches, to vectors and scores."""
