"""The CPU back end: packed weights and numba kernels."""
