"""From sequences of tokens to pooled vectors or NLLs, on any back end."""
