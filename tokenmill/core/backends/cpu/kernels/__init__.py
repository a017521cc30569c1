"""CPU kernels. They know arrays and number formats, and nothing of models."""
