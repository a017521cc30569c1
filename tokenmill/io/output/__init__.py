"""A job's output: its parts, its manifest and its single file."""
