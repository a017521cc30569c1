"""The perplexity task."""
