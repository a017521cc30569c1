"""Models, tokenizers and kernels. Nothing here knows of Arrow, Ray or corpus files."""
