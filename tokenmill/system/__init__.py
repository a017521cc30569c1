"""The cache, and the machine's CPUs and memory."""
