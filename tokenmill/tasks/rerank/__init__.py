"""The rerank task."""
