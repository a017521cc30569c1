"""Run models on an NVIDIA GPU."""
