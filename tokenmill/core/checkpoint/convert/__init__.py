"""Convert a transformers or sentence-transformers folder to a GGUF."""
