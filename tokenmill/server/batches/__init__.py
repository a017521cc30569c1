"""OpenAI's files and batches. The server keeps their records, and a child process computes them."""
